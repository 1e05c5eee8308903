"""Sends a real `omni serve` good and bad requests while it loses processes, then looks for damage."""

import argparse
import asyncio
import contextlib
import functools
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from testing.checkpoints import tiny_tts
from testing.harness import serving
from testing.soak.clients import Clients
from testing.soak.server import SPOIL, TIDY
from testing.soak.ties import has_tie

FORMS = {"full": (10_000, 50, 25, 1000), "short": (600, 4, 3, 300), "spoil": (100, 0, 0, 300)}
"""Requests, kills of workers, kills of frontends, and requests to warm up with."""
FRONTENDS = 3
CHECKS = {"hang", "audio", "process", "descriptor", "block", "segment", "memory"}
GROWTH = 1.05
CALM = 0.25
"""The last part of a run has no kills, since a restart would hide what a worker leaks."""
FLAGS = [
    *("--load-format", "dummy", "--device", "cpu", "--process", "--enable-sleep-mode"),
    *("--shm-threshold-bytes", "0", "--codec-chunk-frames", "4", "--max-model-len", "256"),
    *("--kv-cache-memory-bytes", "500000", "--step-timeout", "8", "--stall-timeout", "600"),
    *("--port", "0", "--uvicorn-log-level", "warning", "--api-server-count", str(FRONTENDS)),
]
"""Every chunk crosses shared memory, and the KV cache is small enough for requests to be preempted."""
ONCE = {"connection": "close"}
"""So that no connection of the soak's own stays with a frontend that is to be killed."""


@contextlib.contextmanager
def served(folder):
    """The server, with `ask` for its side door. All its temporary files go in `folder`."""
    ours, theirs = socket.socketpair()
    ours.settimeout(120)
    model = tiny_tts.write(folder / "model", "base")
    with ours, theirs, (folder / "server.log").open("wb") as log, ours.makefile() as answers:
        process = subprocess.Popen(
            [sys.executable, "-m", "testing.soak.server", str(theirs.fileno()), "serve", model, *FLAGS],
            stdout=log,
            stderr=log,
            pass_fds=[theirs.fileno()],
            env=os.environ | {"TMPDIR": str(folder)},
        )

        def ask(word="usage"):
            ours.sendall(f"{word}\n".encode())
            return json.loads(answers.readline())

        server = serving.Server(process, folder / "server.log")
        server.ask = ask
        try:
            yield server.wait_ready()
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for child in server.children if process.poll() is None else ():  # One may be stopped.
                    child.kill()
            process.kill()
            process.wait(20)


def census(server, folder):
    """What the idle server holds, by check and holder."""
    state = server.ask("tidy")
    for frontend in server.frontends:
        frontend.send_signal(TIDY)
    server.http.get("/metrics", headers=ONCE)  # It waits for every frontend.
    holders = {"main": [server.process.pid], "frontend": [one.pid for one in server.frontends]}
    holders |= {name: [pid] for name, pid in state["pids"].items()}
    counts = {("process", "children"): len(server.children)}
    counts["descriptor", "socket files"] = len(list(folder.glob("omni-*/*")))
    for name, usage in state["usage"].items():
        counts["block", name] = usage["requests"] + usage["slots"] + usage["blocks"]
    for name, pids in holders.items():
        for pid in pids:
            for check, count in holdings(pid).items():
                counts[check, name] = max(counts.get((check, name), 0), count)
    return counts


def holdings(pid):
    process, maps = psutil.Process(pid), Path(f"/proc/{pid}/maps").read_text()
    segments = len(set(re.findall(r"(\d+) +/(?:memfd:|dev/shm/)", maps)))
    return {"segment": segments, "descriptor": process.num_fds(), "memory": process.memory_info().rss}


def excess(before, now):
    allowed = {key: {"memory": GROWTH, "block": 0}.get(key[0], 1) * count for key, count in before.items()}
    return {key: f"{key[1]}: {before[key]:,} became {now[key]:,}" for key in now if now[key] > allowed[key]}


def restarts(server):
    """None while a stage is not ready."""
    reply = server.http.get("/health", headers=ONCE)
    return sum(stage["restarts"] for stage in reply.json()["stages"]) if reply.is_success else None


def strike(server, number, rng):
    """Kill or stop a worker, and give the time from then until the server was healthy again."""
    began, before = (
        time.monotonic(),
        serving.until(lambda: [n for n in [restarts(server)] if n is not None])[0],
    )
    pid = rng.choice(list(server.ask()["pids"].values()))
    os.kill(pid, signal.SIGSTOP if number % 4 == 1 else signal.SIGKILL)
    serving.until(lambda: (restarts(server) or 0) > before, 300)
    return began, time.monotonic()


def frontend_restarts(server):
    metrics = server.http.get("/metrics", headers=ONCE).text
    return int(float(re.search(r"frontend_restarts_total{.*} (.*)", metrics)[1]))


def strike_frontend(server, number, rng):
    """Kill a frontend, or leave it stopped. Gives that time and the ports of its clients."""
    began, victim = time.monotonic(), rng.choice(server.frontends)
    victim.suspend()
    serving.until(lambda: victim.status() == psutil.STATUS_STOPPED)
    ports = {one.raddr.port for one in victim.net_connections("tcp") if one.raddr}
    if number % 4 != 1:
        victim.kill()
    serving.until(lambda: serving.is_gone(victim) and len(server.frontends) == FRONTENDS, 300)
    return began, time.monotonic(), ports


def is_excused(failure, outages):
    """A worker's death may fail any request at the time, and a frontend's only those that it held."""
    return any(
        failure.began < over
        and struck < failure.ended
        and (failure.port in ports[0] if ports else failure.by_worker)
        for struck, over, *ports in outages
    )


async def soak(server, folder, form, seed):
    requests, kills, frontend_kills, warm_up = FORMS[form]
    clients, rng = Clients(server.url, 30 if form == "spoil" else 180), random.Random(seed)
    first = seed * 1_000_000
    await clients.load(range(first + requests, first + requests + warm_up))
    await asyncio.sleep(1)
    before = census(server, folder)
    clients.counts.clear()
    if form == "spoil":
        server.ask("spoil")
        for frontend in server.frontends:
            frontend.send_signal(SPOIL)

    async def strikes():
        outages, blows = [], [(strike, n) for n in range(kills)]
        for number in range(frontend_kills):
            blows.insert(rng.randrange(len(blows)), (strike_frontend, number))
        for blow, number in blows:
            while clients.counts.total() < (len(outages) + 1) * requests * (1 - CALM) / len(blows):
                await asyncio.sleep(0.01)
            outages.append(await asyncio.to_thread(blow, server, number, rng))
            print(f"{clients.counts.total()} requests sent, {len(outages)} processes replaced", flush=True)
        return outages

    began = time.monotonic()
    _, outages = await asyncio.gather(clients.load(range(first, first + requests)), strikes())
    seconds, faults = time.monotonic() - began, clients.faults
    for failure in clients.failures:
        if not is_excused(failure, outages):
            faults["reply"].append(f"{failure.why}, though neither a worker nor its frontend had been killed")
    if frontend_restarts(server) != frontend_kills:
        faults["restart"].append(f"{frontend_restarts(server)} new frontends for {frontend_kills} kills")
    if restarts(server) != kills:
        faults["restart"].append(f"{restarts(server)} restarts for {kills} kills")

    deadline = time.monotonic() + 10  # The last aborts may still be on their way.
    while excess(before, after := census(server, folder)) and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
    for (check, _), line in excess(before, after).items():
        faults[check].append(line)
    print(f"{requests} requests in {seconds:.0f} s: {dict(clients.counts)}")
    killed = f"{kills} workers and {frontend_kills} frontends killed or stopped"
    print(f"{killed}, which failed {len(clients.failures)} requests")
    for key in sorted(after):
        print(f"{', '.join(key)}: {before[key]:,} after the warm-up, {after[key]:,} at the end", flush=True)

    for path in ("/pause", "/resume"):  # So that nothing in a cache can confirm itself.
        server.http.post(path).raise_for_status()
    await clients.compare(functools.partial(has_tie, folder / "model"))
    print(f"{sum(replies.total() for replies in clients.heard.values())} replies compared, warm-up included")
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", dest="form", action="store_const", const="short", default="full")
    parser.add_argument(
        "--spoil",
        dest="form",
        action="store_const",
        const="spoil",
        help="damage the server, and succeed only if every check fails",
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, served(folder := Path(name)) as server:
        try:
            faults = asyncio.run(soak(server, folder, options.form, options.seed))
        except BaseException:
            print(server.log[-5000:])
            raise
        children = server.children
        server.process.terminate()
        assert server.process.wait(60) == 0
        serving.until(lambda: all(map(serving.is_gone, children)) and not list(folder.glob("omni-*")))
        if "Traceback" in (log := server.log):
            faults["log"].append(log[log.index("Traceback") :][:3000])
    for check, lines in faults.items():
        print(f"FAILED, {check} ({len(lines)}):", *lines[:5], sep="\n  ")
    if options.form == "spoil":
        sys.exit(f"These checks missed the damage: {CHECKS - faults.keys()}" if CHECKS - faults.keys() else 0)
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
