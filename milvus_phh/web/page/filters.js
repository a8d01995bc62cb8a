// The controls that narrow a search, and the chips that show what it is made of.
import { getSearchState, startSearch } from "./address.js";
import { fetchJson, loadThumbnail } from "./api.js";
import { attachCompletion } from "./completion.js";
import { $, createChip, createElement, formatLabel, formatValue } from "./dom.js";

let facets = { values: {}, date: null };

export async function loadFilters() {
  const loadedFacets = await fetchJson("facets").catch(() => facets);
  if (JSON.stringify(loadedFacets) === JSON.stringify(facets)) return;
  facets = loadedFacets;
  const dates = facets.date ? [createDateInput("From", ">="), createDateInput("To", "<=")] : [];
  $("facets").replaceChildren(...Object.entries(facets.values).map(createMenu), ...dates);
  showValues();
}

export const filterByTag = (tag) => startSearch({ tags: [...new Set([...getSearchState().tags, tag])] });

export function showChips() {
  const { like, photo, tags, where } = getSearchState();
  const createRemoveHandler = (changes) => () => { startSearch(changes); $("words").focus(); };
  const chips = [
    ...tags.map((tag) => createChip(`Tag: ${tag}`, `the tag ${tag}`, createRemoveHandler({ tags: tags.filter((other) => other !== tag) }))),
    ...Object.entries(where).map(([name, value]) => createChip(`${formatLabel(name)}: ${formatCondition(value)}`, formatLabel(name), createRemoveHandler({ where: setCondition(name) }))),
  ];
  if (like || photo) {
    const image = createElement("img", { alt: "" });
    if (photo) image.src = photo.url;
    else loadThumbnail(image, like, 480);
    const words = createElement("span", {}, `Like ${photo?.name ?? like}`, photo && createElement("small", {}, "Links don't carry this photo"));
    chips.unshift(createChip([image, words], "the photo", createRemoveHandler({ like: null, photo: null })));
  }
  $("chips").replaceChildren(...chips);
  showValues();
}

// One chip for each phrase that the server didn't take as a description. Removing it searches for the rest.
export function showParsedText(parsed) {
  $("parsed").replaceChildren(...(parsed?.parts ?? []).map((part) => {
    const label = describePart(part);
    return createChip(label, label, () => { startSearch({ words: part.remainder }); $("words").focus(); });
  }));
}

export function describePart({ kind, name, value, is_negated: isNegated }) {
  if (kind === "correction") return `Spelling: ${name} → ${value}`;
  if (kind === "subject") return `Without: ${value}`;
  return `${formatLabel(name ?? kind)}: ${isNegated ? "not " : ""}${value}`;
}

function setCondition(name, value) {
  const { [name]: _, ...others } = getSearchState().where;
  return value === undefined ? others : { ...others, [name]: value };
}

function formatCondition(value) {
  if (!value || typeof value !== "object" || Array.isArray(value)) return formatValue(value);
  const words = { ">=": "from", "<=": "to" };
  return Object.entries(value).map(([operator, bound]) => `${words[operator] ?? operator} ${bound}`).join(" ");
}

function createMenu([name, values]) {
  const options = values.map(([value, count]) => new Option(`${formatValue(value)} (${count.toLocaleString()})`, JSON.stringify(value)));
  return createElement("select", {
    ariaLabel: formatLabel(name),
    onchange: ({ target }) => startSearch({ where: setCondition(name, target.value ? JSON.parse(target.value) : undefined) }),
    getDisplayedValue: (where) => JSON.stringify(where[name]),
  }, new Option(formatLabel(name), ""), ...options);
}

function createDateInput(label, operator) {
  function onchange({ target }) {
    if (target.value && target.value < "1000") return; // the year is still being typed
    const { [operator]: _, ...bounds } = getSearchState().where[facets.date] ?? {};
    if (target.value) bounds[operator] = target.value;
    startSearch({ where: setCondition(facets.date, Object.keys(bounds).length ? bounds : undefined) });
  }
  const getDisplayedValue = (where) => where[facets.date]?.[operator]?.slice?.(0, 10);
  return createElement("label", {}, label, createElement("input", { type: "date", onchange, getDisplayedValue }));
}

function showValues() {
  for (const control of $("facets").querySelectorAll("select, input")) {
    const value = control.getDisplayedValue(getSearchState().where) ?? "";
    if (control.value !== value) control.value = value;
    if (control.selectedIndex < 0) control.selectedIndex = 0;
  }
}

function useTypedTag(tag) {
  $("tag-filter").value = "";
  if (tag) filterByTag(tag);
}

attachCompletion($("tag-filter"), useTypedTag);
$("tag-filter").onkeyup = ({ key, target }) => { if (key === "Enter" && target.value) useTypedTag(target.value.trim()); };
$("filters").open = matchMedia("(min-width: 40rem)").matches;
