// Saves and loads marks.csv.

const REQUIRED_COLUMNS = ["file", "start", "end", "tag", "mark"];
const FORMULA_START = /^'*[=+\-@\t\r]/;
const eventsByKey = new Map(
  survey.tags.flatMap((tag) => [...tag.highest, ...tag.lowest]).map((event) => [getMarkKey(event), event]),
);

// A spreadsheet would evaluate a cell that starts like a formula. Readers remove the apostrophe again.
function formatCell(value) {
  if (typeof value === "number") return value;
  return `"${(FORMULA_START.test(value) ? `'${value}` : value).replaceAll('"', '""')}"`;
}

// `train` finds the audio through this directory's recordings.csv.
function getSurveyDirectory() {
  try {
    return location.protocol === "file:" ? decodeURIComponent(new URL(".", location).pathname) : "";
  } catch {
    return ""; // the path is not valid Unicode
  }
}

function saveMarks() {
  readMarks();
  const lines = new Set([[...REQUIRED_COLUMNS, "site", "recording", "survey"].join(",")]);
  for (const [key, mark] of marks) {
    const { recording, file, site, start, end, tag, label } = { ...mark, ...eventsByKey.get(key), end: mark.end };
    const identity = [site, aliases.get(recording) ?? recording, recording && getSurveyDirectory()];
    const addRow = (name, verdict) => lines.add([file, start, end, name, verdict, ...identity].map(formatCell).join(","));
    if (label !== tag) addRow(tag, "wrong");
    if (label) addRow(label, "right");
  }
  if (!marks.size) return;
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([`\ufeff${[...lines].join("\n")}\n`], { type: "text/csv" }));
  link.download = "marks.csv";
  link.click();
}

function parseRows(text, separator) {
  const rows = [[]];
  const cell = new RegExp(` *(?:"((?:[^"]|"")*)" *|([^${separator}\\r\\n]*))(${separator}|\\r\\n?|\\n|$)`, "g");
  for (const [, quoted, plain, terminator] of text.matchAll(cell)) {
    const value = (quoted?.replaceAll('""', '"') ?? plain).trim();
    rows.at(-1).push(value.startsWith("'") && FORMULA_START.test(value) ? value.slice(1) : value);
    if (terminator !== separator) rows.push([]);
  }
  return rows;
}

// Returns an object for each row under the header, or throws an error that names the first invalid row.
function parseRecords(text) {
  if (/[\0\ufffd]/.test(text)) throw new Error("it is not UTF-8 text. Save it as CSV UTF-8");
  for (const separator of ",;\t") {
    const rows = parseRows(text, separator);
    const getNames = (row) => row.map((name) => name.toLowerCase());
    const headerIndex = rows.findIndex((row) => REQUIRED_COLUMNS.every((name) => getNames(row).includes(name)));
    if (headerIndex < 0) continue;
    return rows.slice(headerIndex + 1).flatMap((row, index) => {
      if (!row.some(Boolean)) return [];
      const record = Object.fromEntries(getNames(rows[headerIndex]).map((name, column) => [name, row[column] ?? ""]));
      const [start, end] = [record.start, record.end].map((cell) => Number(cell.replace(",", ".") || NaN));
      const verdict = record.mark.toLowerCase();
      if (!(start <= end && record.file && record.tag && ["right", "wrong"].includes(verdict))) {
        throw new Error(`row ${headerIndex + index + 2} needs a file, a start and an end in seconds, a tag, and right or wrong`);
      }
      return [{ recording: "", site: "", ...record, start, end, tag: resolveTag(record.tag), verdict }];
    });
  }
  throw new Error(`it has no header with the columns ${REQUIRED_COLUMNS.join(", ")}`);
}

// A row without a recording ID belongs to the one card that has its file name, times and tag.
function identifyRecord(record) {
  const isMatch = (event) =>
    event.file === getFileName(record.file) && ["start", "end", "tag"].every((name) => event[name] === record[name]);
  const matches = record.recording ? [] : [...eventsByKey.values()].filter(isMatch);
  const directories = record.file.split("/").slice(0, -1);
  const isAtSite = (event) => survey.sites.length === 1 || directories.includes(getFileName(event.site));
  return matches.length === 1 && isAtSite(matches[0]) ? matches[0] : record;
}

// A wrong tag that is followed by a right one for the same interval is one mark, unless both have cards.
function loadMarks(text) {
  const loaded = [];
  let previous = null;
  for (const record of parseRecords(text)) {
    const event = identifyRecord(record);
    const isSameInterval = ["recording", "file", "start", "end"].every((name) => previous?.[name] === record[name]);
    if (record.verdict === "right" && isSameInterval && !loaded.at(-1).label && !eventsByKey.has(getMarkKey(event))) {
      loaded.at(-1).label = record.tag;
    } else {
      loaded.push(createMark(event, record.verdict === "right" ? record.tag : ""));
    }
    previous = record;
  }
  changeMarks(loaded.map((mark) => [getMarkKey(mark), mark]));
  return loaded.length;
}
