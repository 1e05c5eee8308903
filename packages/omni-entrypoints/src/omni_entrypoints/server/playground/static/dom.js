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
      place.textContent = error.message;
    }
  };
}
