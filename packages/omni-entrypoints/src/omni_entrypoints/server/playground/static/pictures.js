// Makes or edits an image, or makes a video.

import { events, form, fromBase64, get, post, request } from "./api.js";
import { $, download, element, setStatus } from "./dom.js";
import { naming } from "./files.js";

const POLL_MS = 500;

/** A task for a model that has `imaging`. */
export function pictures({ imaging }) {
  if (!imaging) return null;
  const { makes, min_images: fewest, max_images: most } = imaging;
  // Each field is named after its parameter, and is left out of a request while it is empty.
  const fields = [...document.querySelectorAll("[data-parameter]")].filter(({ id }) => id in imaging.defaults);
  for (const field of fields) field.placeholder = imaging.defaults[field.id] ?? field.placeholder;

  async function run({ asked, answer, signal }) {
    const given = fields.filter((field) => field.value.trim());
    const valueOf = (field) => (field.type === "number" ? field.valueAsNumber : field.value.trim());
    const body = { prompt: asked.text, ...Object.fromEntries(given.map((field) => [field.id, valueOf(field)])) };
    const bar = element("progress", { ariaLabel: "Progress" });
    answer.add(bar);
    const make = makes === "video" ? video : image;
    const made = make(body, asked.files, bar, answer, signal).finally(() => bar.remove());
    const { file, size, seed } = await made;
    const view = element(makes === "video" ? "video" : "img", { className: "made", src: URL.createObjectURL(file) });
    answer.add(Object.assign(view, makes === "video" ? { controls: true, loop: true } : { alt: asked.text }));
    const onclick = () => download(file, `omni-${seed}.${file.type.split("/")[1]}`);
    answer.add(element("div", {}, element("button", { type: "button", onclick }, "Download")));
    answer.note(`${size.replace("x", " × ")} · seed ${seed}`);
  }

  const start = makes === "video" ? "to set in motion" : "to edit";
  const picture = fewest ? ` Attach a picture ${start}.` : most ? ` You may attach a picture ${start}.` : "";
  return {
    name: makes === "video" ? "Video" : "Image",
    hint: `Describe the ${makes} that you want.${picture}`,
    placeholder: "Prompt",
    missing: "Type a prompt first.",
    verb: "Generate",
    kinds: most ? ["image"] : [],
    oneFile: most === 1 || makes === "video",
    settings: fields.map(({ id }) => id),
    keepsDraft: true,
    check({ text, files }) {
      if (!text.trim()) throw new Error("Type a prompt first.");
      if (files.length < fewest) throw new Error(`Attach a picture ${start}.`);
      return $("settings").reportValidity();
    },
    run,
  };
}

async function image(fields, files, bar, answer, signal) {
  const body = { ...fields, stream: true, progress: true };
  let sent = files.length
    ? post("v1/images/edits", form({ ...body, image: files }), signal)
    : post("v1/images/generations", body, signal);
  for (const [at, file] of files.entries()) sent = sent.catch(naming(files[1] ? `image[${at}]` : "image", file));
  const response = await sent;
  answer.requests.push(response.headers.get("x-request-id"));
  let made;
  for await (const event of events(response, signal)) {
    if (event.b64_json) made = event;
    else {
      Object.assign(bar, { max: event.steps, value: event.step });
      setStatus(`Step ${event.step} of ${event.steps}`);
    }
  }
  return { ...made, file: new Blob([fromBase64(made.b64_json)], { type: "image/png" }) };
}

async function video(fields, [picture], bar, answer, signal) {
  // Not aborted: without the job's id, nothing could cancel it.
  const sent = post("v1/videos", form({ ...fields, input_reference: picture }));
  let job = await (await (picture ? sent.catch(naming("input_reference", picture)) : sent)).json();
  const path = `v1/videos/${job.id}`;
  // A job that cannot be deleted expires by itself.
  const drop = () => request(path, { method: "DELETE", keepalive: true }).catch(() => {});
  addEventListener("pagehide", drop);
  try {
    while (job.status !== "completed") {
      if (job.error) throw new Error(job.error.message);
      Object.assign(bar, { max: 100, value: job.progress });
      setStatus(job.status === "queued" ? "Queued" : `${job.progress}%`);
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
      job = await get(path, signal);
    }
    return { ...job, file: await (await request(`${path}/content`, { signal })).blob() };
  } finally {
    removeEventListener("pagehide", drop);
    await drop();
  }
}
