"""How long a payload waits, who frees it, and the bound on what waits."""

import gc
import random
import time

import numpy as np
import pytest

from omni_connectors import BufferFullError, ConnectorClosedError, OmniConnectorBase, PayloadError, PeerError
from omni_connectors.conformance.ends import Ends, eventually, get, held, put
from omni_connectors.conformance.process import Process


def _skip_without_borrow(connector: OmniConnectorBase) -> None:
    if type(connector).borrow is OmniConnectorBase.borrow:
        pytest.skip("it borrows by way of get")


class Lifetime(Ends):
    def test_a_payload_is_fetched_once(self, local: OmniConnectorBase, peer: Process) -> None:
        old = put(local, "old")
        assert peer.run("[get(old), get(old), get(None, 'other')]", old=old) == ["old", None, None]
        assert held(local) == (0, 0)
        assert peer.run("[get(old), get(new, 'newer')]", new=put(local, "new", "newer")) == [None, "new"]

    def test_discard_frees_a_payload(self, local: OmniConnectorBase, peer: Process) -> None:
        code = "[connector.discard('a', 'b', 'key', metadata) for _ in range(2)]; get(metadata)"
        assert peer.run(code, metadata=put(local, np.ones(10**5))) is None
        assert held(local) == (0, 0)

    def test_borrow_frees_a_payload_however_the_block_ends(
        self, local: OmniConnectorBase, peer: Process
    ) -> None:
        first, second = peer.run("[put(np.ones(10**5)), put(2, 'other')]")
        with local.borrow("a", "b", "key", first) as got:
            assert got and got[0].sum() == 10**5
        with pytest.raises(KeyError), local.borrow("a", "b", "other", second):
            raise KeyError
        with local.borrow("a", "b", "key", first) as again:
            assert again is None
        assert peer.run("connector.health()['waiting']") == 0

    def test_a_view_kept_too_long_does_not_crash(self, peer: Process) -> None:
        with self.create() as local, local.borrow("a", "b", "key", peer.run("put(np.ones(10**6))")) as got:
            assert got
        peer.run("connector.close()")
        gc.collect()
        got[0][:] = 2
        assert got[0].sum() == 2 * 10**6

    def test_a_kept_payload_serves_several_readers_at_once(
        self, local: OmniConnectorBase, peer: Process
    ) -> None:
        _skip_without_borrow(local)
        metadata = put(local, np.ones(10**5))
        code = (
            "with connector.borrow('a', 'b', 'key', metadata, keep=True) as got: total = got[0].sum()\ntotal"
        )
        with self.create() as third, third.borrow("a", "b", "key", metadata, keep=True) as got:
            assert got and got[0].sum() == peer.run(code, metadata=metadata) == 10**5
        assert peer.run(code) == 10**5
        local.cleanup("key")
        assert (held(local), peer.run("get(metadata)")) == ((0, 0), None)

    @pytest.mark.parametrize("keep", [False, True])
    def test_a_payload_withdrawn_during_the_block_raises(
        self, local: OmniConnectorBase, peer: Process, keep: bool
    ) -> None:
        _skip_without_borrow(local)
        metadata = peer.run("put(np.ones(9))")
        with pytest.raises(PayloadError), local.borrow("a", "b", "key", metadata, keep) as got:
            assert got
            later = peer.run("connector.cleanup('key'); put(np.zeros(9))")
        assert get(local, later).tolist() == [0] * 9

    def test_what_is_never_fetched_expires(self, peer: Process) -> None:
        with self.create(ttl_seconds=0.2) as local:
            metadata = put(local, np.ones(9))
            time.sleep(0.3)
            assert peer.run("get(metadata)", metadata=metadata) is None
            eventually(lambda: held(local) == (0, 0))

    def test_a_payload_that_expires_during_the_block_raises(self) -> None:
        with self.create(ttl_seconds=0.5) as local:
            _skip_without_borrow(local)

            def outlast() -> bool:
                try:
                    with local.borrow("a", "b", "key", put(local, 1)) as got:
                        time.sleep(0.6 if got else 0)  # a busy machine may let it expire sooner
                except PayloadError:
                    return True
                assert got is None
                return False

            eventually(outlast)

    def test_cleanup_frees_the_unread_payloads_of_many_requests(
        self, local: OmniConnectorBase, peer: Process
    ) -> None:
        keys = "r1", "r1_0_3", "r1:0", "r1/x", "r10", "xr1"
        places = {key: put(local, [key, np.empty(0)], key) for key in keys}
        chunks = [None, b"", np.empty(0), np.ones(10**4)]
        for request in range(200):
            for number, chunk in enumerate(chunks):
                put(local, chunk, f"q{request}_{number}")
        for request_id in ["r1", "unknown", *(f"q{request}" for request in range(200))]:
            local.cleanup(request_id)
        code = "[data[0] for key, metadata in places.items() if (data := get(metadata, key))]"
        assert peer.run(code, places=places) == ["r10", "xr1"]
        assert held(local) == (0, 0)

    def test_a_full_buffer_names_the_size_and_harms_nothing(self, peer: Process) -> None:
        with self.create(pool_bytes=2**20) as local:
            first = put(local, b"1" * 600_000)
            with pytest.raises(BufferFullError, match=r"600\d\d\d bytes"):
                put(local, bytes(600_000), "second")
            assert peer.run("get(metadata).count(b'1')", metadata=first) == 600_000
            with pytest.raises(BufferFullError):
                put(local, bytes(2**21))
            assert peer.run("len(get(metadata))", metadata=put(local, bytes(600_000))) == 600_000
            assert held(local) == (0, 0)

    def test_any_order_of_calls_keeps_every_payload_whole(self, peer: Process) -> None:
        draw, refusals = random.Random(0), 0
        waiting: dict[str, tuple[int, object]] = {}
        with self.create(pool_bytes=2**20) as local:
            for number in range(400):
                if not waiting or draw.random() < 0.6:
                    size = draw.choice([0, 100, draw.randrange(50_000)])
                    try:
                        waiting[str(number)] = size, put(local, np.full(size, number), str(number))
                    except BufferFullError:
                        refusals += 1
                    continue
                size, metadata = waiting.pop(key := draw.choice(list(waiting)))
                if aborted := draw.random() < 0.3:
                    local.cleanup(key)
                code = "data = get(metadata, key); None if data is None else int((data == int(key)).sum())"
                assert peer.run(code, metadata=metadata, key=key) == (None if aborted else size)
                assert held(local)[0] == len(waiting)
        assert refusals

    def test_close_may_be_repeated_and_ends_all_use(self, local: OmniConnectorBase, peer: Process) -> None:
        assert peer.run("get(metadata)", metadata=put(local, 1)) == 1
        metadata = put(local, 2)
        assert local.health()["status"] == "healthy"
        local.close()
        local.close()
        assert local.health()["status"] == "closed"
        for call in (put, get):
            with pytest.raises(ConnectorClosedError):
                call(local, metadata)
        with pytest.raises(PeerError):
            peer.run("get(metadata)", metadata=metadata)
        peer.run("connector.discard('a', 'b', 'key', metadata)")
