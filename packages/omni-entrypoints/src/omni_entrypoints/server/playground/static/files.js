// Files that the user chooses or records.

import { element, reporting } from "./dom.js";

export const kindOf = (file) => file.type.split("/")[0];

/** The file with the type of what it holds. A browser calls every WebM a video. */
export async function typed(file) {
  if (!/^(video\/webm|\w+\/ogg)$/.test(file.type) || kindOf(file) === "audio") return file;
  const video = element("video", { src: URL.createObjectURL(file), preload: "metadata" });
  await new Promise((resolve) => {
    video.onloadedmetadata = video.onerror = resolve;
    setTimeout(resolve, 5000);
  });
  URL.revokeObjectURL(video.src);
  if (video.videoWidth || !video.readyState) return file;
  return new File([file], file.name, { type: file.type.replace(/\w+/, "audio") });
}

/** Makes `button` open the file chooser `input`. A file that `keep` refuses costs no other. */
export function chooser(button, input, errors, keep) {
  button.onclick = () => input.click();
  input.onchange = reporting(errors, async () => {
    const [files, refusals] = [[...input.files], []];
    input.value = "";
    for (const file of files) await keep(file).catch((error) => refusals.push(error.message));
    if (refusals.length) throw new Error(refusals.join(" "));
  });
}

/** A list item that shows `file`. With a `neighbour`, which then takes the focus, it can be removed. */
export function preview(file, neighbour, kind = kindOf(file)) {
  const src = URL.createObjectURL(file);
  const view = kind === "image" ? element("img", { src, alt: "" }) : element(kind, { src });
  if (kind === "audio") view.controls = true;
  const item = element("li", { className: "file", file }, view, element("span", {}, file.name));
  item.discard = () => {
    URL.revokeObjectURL(src);
    item.remove();
  };
  const onclick = () => {
    item.discard();
    neighbour.focus();
  };
  if (neighbour) item.append(element("button", { type: "button", ariaLabel: `Remove ${file.name}`, onclick }, "×"));
  return item;
}

export function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Attach it again.`));
    reader.readAsDataURL(file);
  });
}

/** A handler of rejections that puts the name of `file` where the server's message has its `field`. */
export const naming = (field, file) => (error) => {
  error.message = error.message.replace(`use ${field}:`, () => `use ${file.name}:`);
  throw error;
};
