// Languages by name.

const NAMES = new Intl.DisplayNames("en", { type: "language" });

export const languageName = (code) => NAMES.of(code);

/** An option for each ISO 639 code, in the order of their names. */
export const languageOptions = (codes) =>
  codes.map((code) => new Option(languageName(code), code)).sort((a, b) => a.text.localeCompare(b.text));
