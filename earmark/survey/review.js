// The cards on which events are played and marked.

const player = new Audio();
const cardEvents = new WeakMap();
let playingCard = null;

const getCards = () => [...document.querySelectorAll(".card")];

function reportMissingSnippets() {
  getElement("missing-snippets").hidden = false;
}

function togglePlayback(card) {
  const wasPlaying = card === playingCard && !player.paused;
  const { snippet } = cardEvents.get(card);
  player.pause();
  playingCard?.querySelector(".playhead").removeAttribute("style");
  if (wasPlaying || !snippet) return;
  playingCard = card;
  player.src = `${snippet}.flac`;
  player.play().then(updatePlayhead, (error) => {
    if (error.name === "NotSupportedError") reportMissingSnippets();
  });
}

function updatePlayhead() {
  const playhead = playingCard.querySelector(".playhead");
  playhead.style.left = player.paused ? "" : `${(100 * player.currentTime) / player.duration}%`;
  if (!player.paused) requestAnimationFrame(updatePlayhead);
}

function showMark(card) {
  const event = cardEvents.get(card);
  const label = marks.get(getMarkKey(event))?.label;
  const state = label === undefined ? "" : label === event.tag ? "right" : label ? "other" : "wrong";
  card.dataset.mark = state;
  for (const name of ["right", "wrong"]) card.querySelector(`.${name}`).ariaPressed = state === name;
  card.querySelector(".other").value = state === "other" ? label : "";
  card.querySelector(".unmark").disabled = !state;
  card.querySelector(".new-tag").hidden = !label || survey.classes.includes(label);
}

function showMarks() {
  getCards().forEach(showMark);
  getElement("marked").textContent = `${marks.size} marked`;
  getElement("save").disabled = !marks.size;
  getElement("undo").disabled = !undoStack.length;
}

// A null `label` removes the mark.
function markCard(card, label) {
  const event = cardEvents.get(card);
  showMessage("");
  changeMarks([[getMarkKey(event), label === null ? undefined : createMark(event, label)]]);
  showMarks();
}

function markWithTypedTag(card) {
  const text = card.querySelector(".other").value.trim();
  if (text || card.dataset.mark === "other") markCard(card, text ? resolveTag(text) : null);
}

function formatPosition(seconds) {
  const formatField = (value) => String(Math.floor(value) % 60).padStart(2, "0");
  return `${Math.floor(seconds / 3600)}:${formatField(seconds / 60)}:${formatField(seconds)}`;
}

// `event` may also be a mark whose event is no longer among the selected ones, and so has no snippet.
function createCard(event) {
  const card = getElement("card").content.firstElementChild.cloneNode(true);
  const getPart = (selector) => card.querySelector(selector);
  cardEvents.set(card, event);
  if (event.snippet) {
    const [start, end] = event.interval;
    Object.assign(getPart("img"), { onerror: reportMissingSnippets, src: `${event.snippet}.png` });
    getPart(".extent").style.left = `${(100 * (event.start - start)) / (end - start)}%`;
    getPart(".extent").style.width = `${(100 * (event.end - event.start)) / (end - start)}%`;
    getPart(".facts").textContent = `Score ${event.score.toFixed(2)} · ${event.seconds} s · ${event.level}`;
  } else {
    getPart(".play").hidden = true;
    getPart(".facts").textContent = "This report has no snippet of it.";
  }
  getPart(".time").textContent = event.time || formatPosition(event.start);
  getPart(".site").textContent = event.site;
  getPart(".where").textContent = `${getFileName(event.file)} at ${formatPosition(event.start)}`;
  getPart(".play").onclick = () => togglePlayback(card);
  getPart(".right").onclick = () => markCard(card, event.tag);
  getPart(".wrong").onclick = () => markCard(card, "");
  getPart(".unmark").onclick = () => markCard(card, null);
  getPart(".other").onchange = () => markWithTypedTag(card);
  for (const button of card.querySelectorAll("button")) button.addEventListener("click", () => card.focus());
  return card;
}

// `groups` holds [title, events] pairs.
function showCards(groups) {
  const container = getElement("events");
  player.pause();
  container.replaceChildren();
  for (const [title, events] of groups.filter(([, events]) => events.length)) {
    appendElement(container, "h2", title);
    const list = appendElement(container, "div");
    list.className = "cards";
    list.append(...events.map(createCard));
  }
  getElement("keys").hidden = !container.children.length;
  showMarks();
}
