// The reviewer's marks. The browser stores them, so they persist through a reload and a new report of the survey.
// A mark is { recording, file, site, start, end, tag, label }. `label` is the true tag, or "" if there is none.

const STORAGE_KEY = `earmark 2 ${survey.id}`;
const FORMAT_1_STORAGE_KEY = `earmark ${survey.id}`;
const aliases = new Map(Object.entries(survey.aliases));
const undoStack = [];
let marks = new Map();

function showMessage(text) {
  Object.assign(getElement("message"), { textContent: text, hidden: !text });
}

function getMarkKey({ recording, file, start, tag }) {
  return JSON.stringify([aliases.get(recording) ?? (recording || file), start, tag]);
}

function getFileName(path) {
  return path.split("/").pop();
}

// Another tab may have changed the marks, so they are read again before each change.
function readMarks() {
  try {
    const stored = JSON.parse(localStorage.getItem(STORAGE_KEY));
    if (stored) marks = new Map(stored.map((mark) => [getMarkKey(mark), mark]));
  } catch {
    // `writeMarks` reports that storage is unavailable.
  }
}

// `changes` holds [key, mark] pairs, in which an undefined mark deletes the key.
function writeMarks(changes) {
  for (const [key, mark] of changes) {
    if (mark) marks.set(key, mark);
    else marks.delete(key);
  }
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify([...marks.values()]));
  } catch {
    showMessage("This browser does not store marks. Save them before you leave the page.");
  }
}

function changeMarks(changes) {
  readMarks();
  const effective = changes.filter(([key, mark]) => marks.get(key)?.label !== mark?.label);
  if (effective.length) undoStack.push(effective.map(([key]) => [key, marks.get(key)]));
  writeMarks(effective);
}

// Returns the key of the first mark that it restores.
function undoChange() {
  const changes = undoStack.pop() ?? [];
  readMarks();
  writeMarks(changes);
  return changes[0]?.[0];
}

function createMark({ recording, file, site, start, end, tag }, label) {
  return { recording, file, site, start, end, tag, label };
}

// Letter case and word separators do not distinguish tags. `train` applies the same rule.
function resolveTag(text) {
  const normalize = (name) => name.normalize("NFC").toLowerCase().replace(/[\s_-]+/g, "");
  const names = [...survey.classes, ...[...marks.values()].map((mark) => mark.label)];
  return names.includes(text) ? text : (names.find((name) => name && normalize(name) === normalize(text)) ?? text);
}

// Survey format 1 stored a path, under a hash of Python's text for the recording's key, the start and the tag.
async function convertFormat1Mark([id, { heard: label, ...event }]) {
  const tagText = survey.tags.find((tag) => tag.name === event.tag)?.repr;
  const startText = Number.isInteger(event.start) ? event.start.toFixed(1) : event.start;
  const hasSameName = ([, name]) => name === getFileName(event.file);
  const candidates = [...survey.legacy.filter(hasSameName), ...survey.legacy.filter((entry) => !hasSameName(entry))];
  for (const [key, file, site] of crypto.subtle ? candidates : []) {
    const hash = await crypto.subtle.digest("SHA-256", new TextEncoder().encode(`'${key}'${startText}${tagText}`));
    const hexadecimal = Array.from(new Uint8Array(hash), (byte) => byte.toString(16).padStart(2, "0")).join("");
    if (hexadecimal.startsWith(id)) return createMark({ ...event, recording: key, file, site }, label);
  }
  return createMark({ ...event, recording: "", site: "" }, label);
}

async function migrateMarks() {
  let stored;
  try {
    stored = localStorage.getItem(STORAGE_KEY) ? null : JSON.parse(localStorage.getItem(FORMAT_1_STORAGE_KEY));
  } catch {
    return;
  }
  if (!stored) return;
  const converted = await Promise.all(Object.entries(stored).map(convertFormat1Mark));
  writeMarks(converted.map((mark) => [getMarkKey(mark), mark]));
}
