// Languages by name.

const NAMES = new Intl.DisplayNames("en", { type: "language" });

/** An option for each ISO 639 code, in the order of their names. */
export const languageOptions = (codes) =>
  codes.map((code) => new Option(NAMES.of(code), code)).sort((a, b) => a.text.localeCompare(b.text));
