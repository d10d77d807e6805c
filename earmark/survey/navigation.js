// The choice of tag and site, and the keyboard. The URL holds the choice by name, so a new report reopens it.

const MAX_COLLAPSED_TAGS = 20;
const view = { tag: "", site: "", showsMarks: false }; // an empty name stands for all
let areTagsExpanded = false;
let hasJustAdvanced = false; // the focus was moved by marking a card, so U means that card

function getSiteIndices() {
  return view.site ? [survey.sites.indexOf(view.site)] : [...survey.sites.keys()];
}

function isAtSelectedSite(event) {
  return !view.site || event.site === view.site;
}

function showTagButtons() {
  const countEvents = (tag) => sumValues(getSiteIndices().flatMap((index) => Object.values(tag.counts[index])));
  const normalize = (text) => text.toLowerCase().replace(/[\s_-]+/g, " ");
  const query = normalize(getElement("search").value.trim());
  const matches = survey.tags.filter((tag) => normalize(tag.name).includes(query));
  const shown = matches.filter((tag, index) => areTagsExpanded || index < MAX_COLLAPSED_TAGS || tag.name === view.tag);
  const container = getElement("tags");
  container.replaceChildren();
  for (const tag of [null, ...shown]) {
    const button = appendElement(container, "button", tag?.name ?? "All tags");
    appendElement(button, "small", sumValues((tag ? [tag] : survey.tags).map(countEvents)).toLocaleString());
    button.ariaPressed = !view.showsMarks && view.tag === (tag?.name ?? "");
    button.onclick = () => showView({ tag: tag?.name ?? "", showsMarks: false });
  }
  if (query && !matches.length) appendElement(container, "span", "No tag with events matches the search.");
  if (shown.length < matches.length) {
    const button = appendElement(container, "button", `Show ${matches.length - shown.length} more tags`);
    button.id = "more-tags";
    button.onclick = () => {
      areTagsExpanded = true;
      showTagButtons();
    };
  }
}

// Every mark is listed, whichever site is selected.
function groupMarks() {
  const events = [...marks].map(([key, mark]) => eventsByKey.get(key) ?? mark);
  return [...Map.groupBy(events, (event) => event.tag)].map(([tag, group]) => [`Marked: ${tag}`, group]);
}

function showView(changes = {}) {
  Object.assign(view, changes);
  showMessage("");
  const tag = survey.tags.find(({ name }) => name === view.tag);
  const parameters = { tag: view.tag, site: view.site, ...(view.showsMarks && { marks: "" }) };
  history.replaceState(null, "", `#${new URLSearchParams(parameters)}`);
  getElement("site").value = view.site;
  getElement("marked").ariaPressed = getElement("chart").hidden = view.showsMarks;
  showTagButtons();
  const location = view.site ? ` at ${view.site}` : "";
  showActivity(tag ? [tag] : survey.tags, getSiteIndices(), `${view.tag || "all tags"}${location}`);
  const groups = tag ? [[`Lowest scores: ${tag.name}`, tag.lowest], [`Highest scores: ${tag.name}`, tag.highest]] : [];
  showCards(view.showsMarks ? groupMarks() : groups.map(([title, events]) => [title, events.filter(isAtSelectedSite)]));
}

// After a tag's last card comes the first card of the next tag that has one.
function moveFocus(card, direction) {
  let next = card ? getCards()[getCards().indexOf(card) + direction] : getCards()[0];
  if (!next && !view.showsMarks) {
    const index = survey.tags.findIndex((tag) => tag.name === view.tag);
    const remaining = direction > 0 ? survey.tags.slice(index + 1) : survey.tags.slice(0, Math.max(index, 0)).reverse();
    const tag = remaining.find(({ highest, lowest }) => [...highest, ...lowest].some(isAtSelectedSite));
    if (tag) showView({ tag: tag.name });
    if (tag) next = getCards().at(direction > 0 ? 0 : -1);
  }
  (next ?? card)?.focus();
  if (next) togglePlayback(next);
}

function undoAndFocus() {
  const key = undoChange();
  showMessage("");
  const findCard = () => getCards().find((card) => getMarkKey(cardEvents.get(card)) === key);
  const event = eventsByKey.get(key);
  if (view.showsMarks) showView();
  else if (event && !findCard()) showView({ tag: event.tag, site: isAtSelectedSite(event) ? view.site : "" });
  showMarks();
  findCard()?.focus();
}

function advanceFocus(card) {
  moveFocus(card, 1);
  hasJustAdvanced = true;
}

function handleFieldKey(press, card) {
  if (press.key === "Escape") {
    showMark(card);
    card.focus();
  } else if (press.key === "Enter" && !press.isComposing) {
    markWithTypedTag(card);
    advanceFocus(card);
  }
}

function handleKey(press) {
  const card = press.target.closest(".card");
  if (press.target.matches(".other")) return handleFieldKey(press, card);
  if (press.target.matches("input, select") || press.ctrlKey || press.metaKey || press.altKey) return;
  const markAndAdvance = (label) => {
    markCard(card, label);
    advanceFocus(card);
  };
  const pageActions = {
    arrowright: () => moveFocus(card, 1),
    arrowleft: () => moveFocus(card, -1),
    s: saveMarks,
    u: () => (card?.dataset.mark && !hasJustAdvanced ? markCard(card, null) : undoAndFocus()),
  };
  const cardActions = {
    " ": () => togglePlayback(card),
    y: () => markAndAdvance(cardEvents.get(card).tag),
    n: () => markAndAdvance(""),
    t: () => card.querySelector(".other").focus(),
  };
  const action = { ...pageActions, ...(card && cardActions) }[press.key.toLowerCase()];
  if (!action) return;
  press.preventDefault();
  if (!press.repeat || press.key.startsWith("Arrow")) action();
}

async function loadSelectedFile({ target }) {
  const [file] = target.files;
  try {
    const count = loadMarks(await file.text());
    showView({ showsMarks: true });
    showMessage(`Loaded ${count} marks from ${file.name}.`);
  } catch (error) {
    showMessage(`${file.name} was not loaded: ${error.message}.`);
  }
  target.value = "";
}

function showViewFromUrl() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const [tag, site] = [parameters.get("tag") ?? survey.tags[0]?.name, parameters.get("site")];
  showView({
    tag: survey.tags.some(({ name }) => name === tag) ? tag : "",
    site: survey.sites.includes(site) ? site : "",
    showsMarks: parameters.has("marks"),
  });
}

getElement("site").append(new Option("All sites", ""), ...survey.sites.map((site) => new Option(site, site)));
getElement("names").append(...survey.classes.map((name) => new Option("", name)));
getElement("site").onchange = ({ target }) => {
  showView({ site: target.value, showsMarks: false });
  target.blur(); // so that the review keys do not choose another site
};
getElement("search").oninput = showTagButtons;
getElement("marked").onclick = () => showView({ showsMarks: !view.showsMarks });
getElement("undo").onclick = undoAndFocus;
getElement("load").onclick = () => getElement("marks-file").click();
getElement("marks-file").onchange = loadSelectedFile;
getElement("save").onclick = saveMarks;
getElement("message").onclick = () => showMessage("");
addEventListener("keydown", handleKey);
addEventListener("focusin", () => (hasJustAdvanced = false));
addEventListener("storage", () => {
  readMarks();
  showMarks();
});
addEventListener("hashchange", showViewFromUrl);
migrateMarks().then(() => {
  readMarks();
  showViewFromUrl();
});
