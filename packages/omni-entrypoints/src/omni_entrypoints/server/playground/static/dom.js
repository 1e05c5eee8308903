// Strings reach the page as text nodes, never as markup.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** An event handler that shows the failure of `work` in `place`. */
export function reporting(place, work) {
  return async (event) => {
    if (event?.type === "submit") event.preventDefault();
    place.textContent = "";
    try {
      await work(event);
    } catch (error) {
      if (error.name !== "AbortError") place.textContent = error.message;
    }
  };
}

export function setStatus(text) {
  if ($("status").textContent !== text) $("status").textContent = text; // Or a screen reader repeats it.
}

export function download(blob, name) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export const duration = (ms) => (ms < 999.5 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(2)} s`);
