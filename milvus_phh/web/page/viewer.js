// One photo, large, with all that is known of it.
import { getSearchState, replaceSearchState, startSearch } from "./address.js";
import { fetchJson, buildPath, loadThumbnail } from "./api.js";
import { attachCompletion } from "./completion.js";
import { $, createButton, createChip, createElement, formatLabel, getDisplayName, setMessage, formatValue } from "./dom.js";
import { describePart, filterByTag, loadFilters } from "./filters.js";
import { focusTile, results, TILE_SIZE } from "./results.js";

const LARGE_SIZE = 2048, MIN_SWIPE_PIXELS = 60;
let shownRecord = null, isClosing = false, pending = new AbortController(), saveQueue = Promise.resolve();

export async function showViewer() {
  pending.abort();
  isClosing = false;
  $("new-tag").value = "";
  const { open: id } = getSearchState(), { signal } = (pending = new AbortController());
  if (!id) {
    $("viewer").close();
    focusTile(results.tiles.get(shownRecord?.id));
    return void (shownRecord = null);
  }
  const hit = results.tiles.get(id)?.record, position = results.records.indexOf(hit);
  showRecord(hit ?? { id, tags: [], metadata: {} });
  setMessage("viewer-failure", null);
  $("previous").hidden = position <= 0;
  $("next").hidden = position < 0 || (position === results.records.length - 1 && !results.hasMore);
  $("why").hidden = true;
  $("large").removeAttribute("src");
  $("suggested").replaceChildren();
  if (!$("viewer").open) $("viewer").showModal();
  if (!$("viewer").contains(document.activeElement) || document.activeElement.hidden) $("close").focus();
  loadThumbnail($("large"), id, TILE_SIZE, signal).then(() => loadThumbnail($("large"), id, LARGE_SIZE, signal));
  try {
    showRecord(await fetchJson(buildPath("records", { id }), { signal }));
    results.tiles.get(id)?.load();
  } catch (error) {
    if (error.status === 404) results.remove(id);
    return void (signal.aborted || setMessage("viewer-failure", error.message));
  }
  if (hit && results.queryFields) showReasons(hit, signal).catch(() => {});
  if (!$("editor").hidden) showSuggestions(id, signal).catch(() => {});
}

function showRecord(record) {
  shownRecord = record;
  $("title").textContent = $("large").alt = getDisplayName(record);
  const tags = record.tags.map((tag) => createChip(
    createButton(tag, () => filterByTag(tag), { title: `Only photos tagged ${tag}` }),
    `the tag ${tag}`,
    !$("editor").hidden && (() => updateTags((old) => old.filter((other) => other !== tag))),
  ));
  $("tags").replaceChildren(...(tags.length ? tags : ["None"]));
  const details = [["name", record.id], ...Object.entries(record.metadata)].filter(([, value]) => formatValue(value));
  $("details").replaceChildren(...details.flatMap(([name, value]) => [createElement("dt", {}, formatLabel(name)), createElement("dd", {}, formatValue(value))]));
}

async function showReasons(hit, signal) {
  const { text = null, parts = [] } = results.parsed ?? {}, byPhoto = results.queryFields.id || results.queryFields.image;
  const explanation = text || byPhoto
    ? await fetchJson("explain", { body: { ...results.queryFields, text, hit: hit.id }, signal })
    : { shared_tags: [], shared_words: [], related_tags: [] };
  const resemblance = { same: "nearly the same as", close: "much like", some: "somewhat like" }[explanation.resemblance];
  const reasons = [
    parts.length && `You searched for ${parts.map(describePart).join(", ")}.`,
    explanation.shared_tags.length && `It is tagged ${explanation.shared_tags.join(", ")}.`,
    explanation.shared_words.length && `Its title or tags say ${explanation.shared_words.join(", ")}.`,
    resemblance && `It looks ${resemblance} your photo.`,
    explanation.fits_words && "What it shows fits your words.",
    explanation.related_tags.length && `It has related tags: ${explanation.related_tags.slice(0, 5).join(", ")}.`,
  ].filter(Boolean);
  if (hit.weak) reasons.push("It is not a close match, only among the nearest.");
  else if (!reasons.length) reasons.push(byPhoto ? "It is the same kind of picture as yours." : "It looks like the photos that have these words.");
  $("reasons").replaceChildren(...reasons.map((reason) => createElement("li", {}, reason)));
  $("why").hidden = false;
}

async function showSuggestions(id, signal) {
  const tags = await fetchJson("suggest", { body: { id }, signal });
  const createSuggestionButton = (tag) => createButton(`+ ${tag}`, ({ target }) => { target.remove(); addTags([tag]); }, { ariaLabel: `Add the tag ${tag}` });
  $("suggested").replaceChildren(...tags.map(createSuggestionButton));
}

// One change at a time, each made to the tags as they then are.
function updateTags(change) {
  const { id } = shownRecord, path = buildPath("records", { id });
  if (!$("editor").contains(document.activeElement)) $("close").focus();
  saveQueue = saveQueue.then(async () => {
    const body = { tags: change((await fetchJson(path)).tags) };
    const record = await fetchJson(path, { method: "PATCH", body, validationMessage: "These tags can't be saved." });
    const tile = results.tiles.get(id);
    if (tile) tile.querySelector("small").textContent = (tile.record.tags = record.tags).join(", ");
    if (shownRecord?.id === id) showRecord(record);
    setMessage("viewer-failure", null);
    loadFilters();
  }).catch((error) => setMessage($("viewer").open ? "viewer-failure" : "notice", `The change was not saved. ${error.message}`));
}

function addTags(tags) {
  $("new-tag").value = "";
  if (tags.length) updateTags((old) => [...old, ...tags]);
}

async function moveViewer(direction) {
  const position = results.records.findIndex((record) => record.id === shownRecord.id);
  if (position < 0) return;
  if (position + direction === results.records.length && results.hasMore) await results.more();
  if (!results.records[position + direction] || !getSearchState().open) return;
  replaceSearchState({ open: results.records[position + direction].id, position: position + direction });
  showViewer();
}

function close(event) {
  event.preventDefault();
  if (isClosing) return;
  if ((isClosing = history.state?.openedHere)) return history.back();
  replaceSearchState({ open: null });
  showViewer();
}

$("close").onclick = $("viewer").oncancel = close;
$("previous").onclick = () => moveViewer(-1);
$("next").onclick = () => moveViewer(1);
$("like").onclick = () => startSearch({ like: shownRecord.id, photo: null, words: "" });
$("viewer").onkeydown = (event) => {
  const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (direction && !event.altKey && !event.metaKey && event.target !== $("new-tag")) moveViewer(direction);
};
$("stage").onpointerdown = (start) => {
  $("stage").onpointerup = ({ clientX }) => {
    if (start.pointerType === "touch" && Math.abs(clientX - start.clientX) > MIN_SWIPE_PIXELS) moveViewer(Math.sign(start.clientX - clientX));
  };
};
$("editor").onsubmit = (event) => {
  event.preventDefault();
  addTags($("new-tag").value.split(",").map((tag) => tag.trim()).filter(Boolean));
};
attachCompletion($("new-tag"), (tag) => addTags([tag]), (text) => (text ? [text] : []));
