// The grid. It only grows, so nothing that has been seen moves.
import { getSearchState, pushSearchState, buildUrl, replaceSearchState, getQueryFields } from "./address.js";
import { sendRequest, loadThumbnail } from "./api.js";
import { $, createElement, getDisplayName, setMessage } from "./dom.js";
import { showParsedText } from "./filters.js";

const PAGE_SIZE = 48, MAX_PAGE_SIZE = 1000, MAX_HITS = 10_000;
export const TILE_SIZE = 480;
export let results = null;

class Results {
  records = [];
  tiles = new Map();
  hasMore = true;
  parsed = null;
  #read = 0;
  #after = null;
  #heading = "";
  #loading = null;
  #stop = new AbortController();

  constructor(state) {
    this.queryFields = getQueryFields(state);
    this.filters = { with_tags: state.tags, where: state.where };
  }

  abort() {
    this.#stop.abort();
  }

  // Resolves to whether it went well.
  more(count = PAGE_SIZE) {
    return (this.#loading ??= this.#load(Math.min(count, MAX_PAGE_SIZE)).finally(() => { this.#loading = null; }));
  }

  remove(id) {
    this.tiles.get(id)?.parentElement.classList.add("gone");
  }

  async #load(count) {
    const { signal } = this.#stop, validationMessage = this.queryFields?.id ? "That photo has nothing to compare others by." : "This search can't be done. Try other words, another photo or fewer filters.";
    const [path, page] = this.queryFields
      ? ["search", { ...this.queryFields, offset: this.#read, k: Math.min(count, MAX_HITS - this.#read) }]
      : ["newest", { after: this.#after, limit: count }];
    try {
      const response = await sendRequest(path, { body: { ...page, ...this.filters }, signal, validationMessage });
      const { hits, records = hits, after, date, parsed, hint } = await response.json();
      if (signal.aborted) return false;
      if (!this.#read) {
        $("photos").replaceChildren();
        showParsedText((this.parsed = parsed));
      }
      this.#read += records.length;
      this.#after = after;
      this.hasMore = hits ? hits.length === count && this.#read < MAX_HITS : after !== null;
      for (const record of records) if (!this.tiles.has(record.id)) this.#add(record, date);
      $("status").textContent = this.#summary(response.headers.get("x-unknown-tags"), parsed, hint);
      setMessage("failure", null);
      return true;
    } catch (error) {
      if (signal.aborted) return false;
      if (!this.#read) for (const id of ["photos", "parsed", "status"]) $(id).replaceChildren();
      setMessage("failure", error.message);
      return false;
    } finally {
      if (!signal.aborted) {
        $("photos").ariaBusy = "false";
        Object.assign($("more"), { hidden: !this.hasMore, textContent: $("failure").hidden ? "Show more" : "Try again" });
      }
    }
  }

  #add(record, date) {
    const year = String(record.metadata[date] ?? "").match(/^\d{4}(?!\d)/)?.[0] ?? (this.#heading && "No date");
    const heading = this.queryFields ? (record.weak || this.#heading) && "Less certain matches" : year;
    if (heading && heading !== this.#heading) $("photos").append(createElement("li", { className: "heading" }, createElement("h2", {}, heading)));
    this.#heading = heading || "";
    const tile = createElement("a", {
      href: buildUrl({ open: record.id, position: this.records.length }),
      tabIndex: this.records.length ? -1 : 0,
      record,
      load: () => loadThumbnail(tile.firstChild, record.id, TILE_SIZE, this.#stop.signal).then((found) => tile.classList.toggle("bare", !found)),
    }, createElement("img", { alt: "" }), createElement("span", {}, getDisplayName(record), createElement("small", {}, record.tags.slice(0, 8).join(", "))));
    $("photos").append(createElement("li", {}, tile));
    this.records.push(record);
    this.tiles.set(record.id, tile);
    tileObserver.observe(tile);
  }

  #summary(unknown, parsed, hint) {
    const isFiltered = this.filters.with_tags.length || Object.keys(this.filters.where).length || parsed?.parts.length;
    const isListing = parsed && !parsed.text && Object.keys(this.queryFields).length === 1;
    if (this.records.length && isListing) return "";
    if (this.records.length) return !this.queryFields ? "" : this.records[0].weak ? "Nothing matches closely. These come nearest." : "Best matches first.";
    if (hint) return hint;
    if (isFiltered) return "Nothing matches. Try it with fewer filters.";
    if (unknown) return `No photo has the tag ${decodeURIComponent(unknown)}`;
    return this.queryFields ? "Nothing matches. Try other words." : "There are no photos here yet.";
  }
}

export async function showResults(state) {
  results?.abort();
  tileObserver.disconnect();
  const ownResults = (results = new Results(state));
  $("photos").ariaBusy = "true";
  $("more").hidden = true;
  $("status").textContent = ownResults.queryFields ? "Searching…" : "";
  while (await ownResults.more(state.position - ownResults.records.length + PAGE_SIZE) && ownResults.hasMore && ownResults.records.length <= state.position);
  if (ownResults !== results) return;
  const tile = state.position && [...ownResults.tiles.values()][state.position];
  if (tile) tile.scrollIntoView();
  else scrollTo(0, 0);
}

export function focusTile(tile) {
  if (!tile) return;
  for (const other of $("photos").querySelectorAll("[tabindex='0']")) other.tabIndex = -1;
  tile.tabIndex = 0;
  tile.focus();
}

const tileObserver = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    tileObserver.unobserve(target);
    target.load();
  }
}, { rootMargin: "100%" });

function saveScrollPosition() {
  if (!results || getSearchState().open || $("photos").ariaBusy === "true") return;
  const top = document.querySelector("header").getBoundingClientRect().bottom;
  const position = [...results.tiles.values()].findIndex((tile) => tile.getBoundingClientRect().bottom > top + 8);
  if (Math.max(position, 0) !== getSearchState().position) replaceSearchState({ position: Math.max(position, 0) });
}

// The grid is one stop for Tab, and the arrows move in it.
$("photos").onkeydown = (event) => {
  const tiles = [...results.tiles.values()], tileIndex = tiles.indexOf(event.target), { offsetTop, offsetLeft } = event.target;
  const moves = {
    ArrowRight: () => tiles[tileIndex + 1],
    ArrowLeft: () => tiles[tileIndex - 1],
    ArrowDown: () => tiles.find((tile) => tile.offsetTop > offsetTop && tile.offsetLeft >= offsetLeft) ?? tiles.at(-1),
    ArrowUp: () => tiles.findLast((tile) => tile.offsetTop < offsetTop && tile.offsetLeft <= offsetLeft),
  };
  if (!moves[event.key] || event.altKey || event.metaKey) return;
  event.preventDefault();
  focusTile(moves[event.key]());
};

$("photos").onclick = (event) => {
  const tile = event.target.closest("a");
  if (!tile || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  saveScrollPosition();
  pushSearchState({ open: tile.record.id });
};

$("more").onclick = async () => {
  const previousCount = results.records.length;
  if (await results.more()) focusTile([...results.tiles.values()].at(Math.min(previousCount, results.records.length - 1)));
};

let scrollTimer;
addEventListener("scroll", () => {
  clearTimeout(scrollTimer);
  scrollTimer = setTimeout(saveScrollPosition, 150);
  const isNear = $("more").getBoundingClientRect().top < 2 * innerHeight;
  if (isNear && !$("more").hidden && $("failure").hidden && document.activeElement !== $("more")) results.more();
});
history.scrollRestoration = "manual";
