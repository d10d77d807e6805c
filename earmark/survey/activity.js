// The grid of days and hours. Names and numbers enter the page only as text.

const HOURS = Array.from({ length: 24 }, (_, hour) => String(hour).padStart(2, "0"));
const DAY_MILLISECONDS = 86_400_000;
const MAX_COLLAPSED_ROWS = 15;
const MAX_EMPTY_ROWS = 31; // a longer period without recordings shares one row

const getElement = (id) => document.getElementById(id);

function appendElement(parent, name, text = "") {
  const child = parent.appendChild(document.createElement(name));
  child.textContent = text;
  return child;
}

function sumValues(values) {
  return values.reduce((total, value) => total + value, 0);
}

// Adds up objects that map `YYYY-MM-DD HH` to a number. The empty key is for audio without a clock time.
function sumByHour(objects) {
  const totals = new Map();
  for (const object of objects) {
    for (const [hour, value] of Object.entries(object)) totals.set(hour, (totals.get(hour) ?? 0) + value);
  }
  return totals;
}

// Returns every day from the first of `monitoredDays` to the last, as [first, last] for a long period without any.
function listDays(monitoredDays) {
  const formatDay = (time) => new Date(time).toISOString().slice(0, 10);
  return monitoredDays.flatMap((day, index) => {
    const time = Date.parse(day);
    const emptyCount = index ? (time - Date.parse(monitoredDays[index - 1])) / DAY_MILLISECONDS - 1 : 0;
    const getEmptyDay = (offset) => formatDay(time - (emptyCount - offset) * DAY_MILLISECONDS);
    if (emptyCount > MAX_EMPTY_ROWS) return [[getEmptyDay(0), getEmptyDay(emptyCount - 1)], [day]];
    return [...Array.from({ length: emptyCount }, (_, offset) => [getEmptyDay(offset)]), [day]];
  });
}

// Shading follows the rate, so that a partly monitored hour does not appear quiet.
function appendRow(body, { title, cells, lastEmptyDay }, maxRate) {
  const row = appendElement(body, "tr");
  appendElement(row, "th", title).scope = "row";
  if (lastEmptyDay) {
    const cell = appendElement(row, "td", `No recordings until after ${lastEmptyDay}`);
    Object.assign(cell, { colSpan: HOURS.length, className: "unmonitored" });
  }
  for (const { hour, count, seconds } of cells) {
    const cell = appendElement(row, "td", seconds ? count.toLocaleString() : "");
    const rate = (3600 * count) / seconds;
    const summary = `${count} events in ${(seconds / 60).toFixed(1)} monitored minutes, ${rate.toFixed(1)} an hour`;
    cell.title = `${title}, ${hour}:00: ${seconds ? summary : "not monitored"}`;
    if (!seconds) {
      cell.className = "unmonitored";
      continue;
    }
    const fraction = Math.min(1, rate / maxRate);
    cell.style.background = `hsl(205 65% ${94 - 64 * fraction}%)`;
    cell.style.color = fraction > 0.7 ? "#fff" : "";
  }
}

function showActivity(tags, siteIndices, title, isExpanded = false) {
  const seconds = sumByHour(siteIndices.map((index) => survey.monitored[index]));
  const counts = sumByHour(tags.flatMap((tag) => siteIndices.map((index) => tag.counts[index])));
  const sumCells = (days) =>
    HOURS.map((hour) => {
      const sumDays = (values) => sumValues(days.map((day) => values.get(`${day} ${hour}`) ?? 0));
      return { hour, count: sumDays(counts), seconds: sumDays(seconds) };
    });
  const days = [...new Set([...seconds.keys()].filter(Boolean).map((hour) => hour.slice(0, 10)))].sort();
  const rows = listDays(days).map(([day, last]) => ({ title: day, cells: last ? [] : sumCells([day]), lastEmptyDay: last }));
  if (days.length > 1) rows.unshift({ title: "All days", cells: sumCells(days) });
  // A few seconds of an hour can have any rate, and must not set the scale.
  const rates = rows.flatMap(({ cells }) => cells.map((cell) => (3600 * cell.count) / Math.max(cell.seconds, 60)));
  const maxRate = rates.reduce((max, rate) => Math.max(max, rate), 1);

  const table = getElement("activity");
  table.replaceChildren();
  table.hidden = !days.length;
  table.onclick = (click) => (getElement("activity-detail").textContent = click.target.title);
  const header = appendElement(appendElement(table, "thead"), "tr");
  for (const hour of ["Hour", ...HOURS]) appendElement(header, "th", hour).scope = "col";
  const body = appendElement(table, "tbody");
  const shownRows = isExpanded ? rows : rows.slice(0, MAX_COLLAPSED_ROWS);
  for (const row of shownRows) appendRow(body, row, maxRate);
  Object.assign(getElement("more-days"), {
    hidden: shownRows.length === rows.length,
    textContent: `Show all days, to ${days.at(-1)}`,
    onclick: () => showActivity(tags, siteIndices, title, true),
  });

  const legend = `Hours are in ${survey.zone}. Darker is a higher event rate; select an hour for its counts. Hatched hours were not monitored.`;
  const notes = days.length ? [legend] : [];
  if (seconds.has("")) {
    const minutes = (seconds.get("") / 60).toFixed(1);
    notes.push(`${counts.get("") ?? 0} events are in ${minutes} minutes of recordings that have no clock time.`);
  }
  getElement("activity-title").textContent = `Activity: ${title}`;
  getElement("activity-note").textContent = notes.join(" ");
  getElement("activity-detail").textContent = "";
}
