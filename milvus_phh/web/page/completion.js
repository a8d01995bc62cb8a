// A list of the library's tags under an input, as it is typed.
import { fetchJson, buildPath } from "./api.js";
import { createElement } from "./dom.js";

// `getPrefixes` gives the parts of the text that may begin a tag. `onSelect` gets a tag, and the part that it completes.
export function attachCompletion(input, onSelect, getPrefixes = (text) => [text]) {
  const list = createElement("ul", { id: `${input.id}-tags`, role: "listbox", ariaLabel: "Tags", hidden: true });
  let active = -1, requestNumber = 0;
  Object.assign(input, { role: "combobox", ariaAutoComplete: "list", autocomplete: "off", autocapitalize: "off" });
  input.setAttribute("aria-controls", list.id);
  input.after(list);

  function showOptions(options) {
    requestNumber += 1;
    list.replaceChildren(...options.map(([tag, typed], optionIndex) => createElement("li", {
      id: `${list.id}-${optionIndex}`, role: "option", onclick: () => { showOptions([]); onSelect(tag, typed); },
    }, tag)));
    list.hidden = !options.length;
    input.ariaExpanded = String(!list.hidden);
    highlightOption(-1);
  }

  function highlightOption(optionIndex) {
    active = optionIndex;
    [...list.children].forEach((option, index) => { option.ariaSelected = String(index === optionIndex); });
    input.setAttribute("aria-activedescendant", list.children[optionIndex]?.id ?? "");
    list.children[optionIndex]?.scrollIntoView({ block: "nearest" });
  }

  async function loadOptions() {
    const ownRequestNumber = (requestNumber += 1);
    const fetchOptions = async (prefix) => (await fetchJson(buildPath("tags", { prefix })).catch(() => [])).map((tag) => [tag, prefix]);
    const options = (await Promise.all(getPrefixes(input.value).map(fetchOptions))).flat();
    if (ownRequestNumber === requestNumber) showOptions(options.filter(([tag], index) => options.findIndex(([other]) => other === tag) === index));
  }

  input.oninput = input.onclick = loadOptions;
  input.onblur = () => showOptions([]);
  list.onmousedown = (event) => event.preventDefault(); // which would take the focus from the input
  input.onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key], count = list.children.length;
    if (step && count) highlightOption((Math.max(active, -1 + (step < 0)) + step + count) % count);
    else if (step) loadOptions();
    else if (event.key === "Enter" && active >= 0) list.children[active].click();
    else if (event.key === "Escape" && count) showOptions([]);
    else return void (event.key === "Enter" && showOptions([]));
    event.preventDefault();
  };
}
