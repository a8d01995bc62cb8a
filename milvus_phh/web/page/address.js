// The URL holds the search and the scroll position. An uploaded photo is too large for it, and stays in the history.
import { $ } from "./dom.js";

export function getSearchState() {
  const parameters = new URLSearchParams(location.search);
  return {
    words: parameters.get("q") ?? "",
    like: parameters.get("id"),
    tags: parameters.getAll("tag"),
    where: parseWhere(parameters.get("where")),
    hadUpload: parameters.has("photo"),
    photo: history.state?.photo ?? null,
    position: Math.max(parseInt(parameters.get("at")) || 0, 0),
    open: parameters.get("open"),
  };
}

export function buildUrl(changes) {
  const { words, like, tags, where, hadUpload, photo, position, open } = { ...getSearchState(), ...changes };
  const pairs = [
    ["q", words],
    ["id", like],
    ["photo", (photo || hadUpload) && "uploaded"],
    ...tags.map((tag) => ["tag", tag]),
    ["where", Object.keys(where).length && JSON.stringify(where)],
    ["at", position],
    ["open", open],
  ].filter(([, value]) => value);
  return pairs.length ? `?${new URLSearchParams(pairs)}` : location.pathname;
}

// Adds a history entry, which Back undoes.
export function pushSearchState(changes) {
  const { photo, open } = { ...getSearchState(), ...changes };
  history.pushState({ photo, openedHere: Boolean(open) }, "", buildUrl(changes));
  dispatchEvent(new Event("moved"));
}

export const startSearch = (changes) => pushSearchState({ words: $("words").value.trim(), position: 0, open: null, hadUpload: false, ...changes });

export const replaceSearchState = (changes) => history.replaceState(history.state, "", buildUrl(changes));

// What the server is asked for; null if the photos are only browsed.
export function getQueryFields({ words, like, photo }) {
  const queryFields = { ...(words && { text: words }), ...(photo ? { image: photo.url.split(",")[1] } : like && { id: like }) };
  return Object.keys(queryFields).length ? queryFields : null;
}

function parseWhere(where) {
  try {
    return { ...JSON.parse(where) };
  } catch {
    return {};
  }
}
