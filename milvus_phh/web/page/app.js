// The page follows its URL: every action changes that, and `renderState` then shows what it says.
import { getSearchState, startSearch } from "./address.js";
import { fetchJson, createPreview } from "./api.js";
import { attachCompletion } from "./completion.js";
import { $, setMessage } from "./dom.js";
import { loadFilters, showChips } from "./filters.js";
import { showResults } from "./results.js";
import { showViewer } from "./viewer.js";

const POLL_MS = 4000, MAX_TAG_WORDS = 3;
const MISSING_UPLOAD_MESSAGE = "This link is to a search with an uploaded photo, which a link can't carry. Choose the photo again. Until then, this is the rest of the search.";
let shownSearch = null, count = null;

async function renderState() {
  const state = getSearchState(), { position, open, ...searchState } = state;
  if (JSON.stringify(searchState) !== shownSearch) {
    shownSearch = JSON.stringify(searchState);
    $("words").value = state.words;
    document.title = [state.words, $("name").textContent].filter(Boolean).join(" – ");
    setMessage("notice", state.hadUpload && !state.photo && MISSING_UPLOAD_MESSAGE);
    showChips();
    $("viewer").close();
    await showResults(state);
  }
  if (getSearchState().open || $("viewer").open) showViewer();
}

function submitSearch(changes) {
  shownSearch = null; // the same search again shows what has changed since
  startSearch(changes);
}

async function searchByPhoto(file) {
  if (!file || $("choose").hidden || $("library").hidden) return;
  const previousUrl = location.href, status = $("status").textContent;
  $("status").textContent = "Reading the photo…";
  const url = await createPreview(file).catch((error) => setMessage("notice", error.message));
  const hasNavigated = getSearchState().open && location.href !== previousUrl;
  if (url && !hasNavigated) submitSearch({ like: null, photo: { name: file.name, url } });
  else if ($("status").textContent === "Reading the photo…") $("status").textContent = status;
}

async function showLibrary() {
  const library = await fetchJson("library");
  $("name").textContent = library.name;
  $("count").textContent = `${library.photos.toLocaleString()} ${library.photos === 1 ? "photo" : "photos"}`;
  $("choose").hidden = !library.reads_photos;
  $("editor").hidden = !library.writes;
  if (count !== library.photos) loadFilters();
  count = library.photos;
}

async function initializePage() {
  try {
    await showLibrary();
  } catch (error) {
    if (error.status === 401) return;
    setMessage("unreachable", error.message);
    return void setTimeout(initializePage, POLL_MS);
  }
  setMessage("unreachable", null);
  $("unlock").hidden = true;
  $("library").hidden = false;
  if (matchMedia("(pointer: fine)").matches) $("words").focus();
  shownSearch = null;
  renderState();
}

addEventListener("locked", () => {
  if (sessionStorage.getItem("token") === null && !$("unlock").hidden) return;
  $("wrong-token").hidden = sessionStorage.getItem("token") === null;
  sessionStorage.removeItem("token");
  $("viewer").close();
  $("library").hidden = true;
  $("unlock").hidden = false;
  $("token").focus();
  $("token").select();
});
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", $("token").value.trim());
  initializePage();
};

$("search").onsubmit = (event) => { event.preventDefault(); submitSearch(); };
attachCompletion($("words"), (tag, typed) => {
  $("words").value = $("words").value.slice(0, $("words").value.length - typed.length) + tag;
  submitSearch();
}, (text) => (text ? [...text.matchAll(/[^\s,]+/g)].slice(-MAX_TAG_WORDS).map((word) => text.slice(word.index)) : [""]));
$("name").onclick = (event) => event.detail < 2; // not the second half of a double click on the viewer's cross
$("choose").onclick = () => $("file").click();
$("file").onchange = ({ target }) => { searchByPhoto(target.files[0]); target.value = ""; };
addEventListener("paste", (event) => searchByPhoto(event.clipboardData.files[0]));
addEventListener("dragover", (event) => { event.preventDefault(); document.body.classList.add("dropping"); });
addEventListener("dragleave", () => document.body.classList.remove("dropping"));
addEventListener("drop", (event) => {
  event.preventDefault();
  document.body.classList.remove("dropping");
  searchByPhoto(event.dataTransfer.files[0]);
});

for (const event of ["moved", "popstate"]) addEventListener(event, () => $("library").hidden || renderState());
const pollLibrary = () => document.hidden || $("library").hidden || showLibrary().catch(() => {});
addEventListener("focus", pollLibrary);
setInterval(pollLibrary, POLL_MS);
initializePage();
