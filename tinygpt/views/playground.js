// The playground's client side: it marks stale views, and highlights tokens by attention weight.

const TOP_KEY_COUNT = 3;
const QUANTIZATION_SCALE = 255;
const expectedInputs = new Map(); // view id -> the current values of its controls, as JSON
let selectedQuery = { text: null, index: 0 };

function setExpectedInputs(viewId, values) {
  expectedInputs.set(viewId, JSON.stringify(values));
  markStaleViews();
}

function markStaleViews() {
  for (const [viewId, values] of expectedInputs) {
    const container = document.getElementById(viewId);
    const renderedInputs = container?.querySelector("[data-inputs]")?.dataset.inputs;
    const isStale = !renderedInputs || JSON.stringify(JSON.parse(renderedInputs)) !== values;
    container?.toggleAttribute("data-stale", isStale);
  }
}

function scrollToBottom() {
  for (const container of document.querySelectorAll(".scroll")) container.scrollTop = container.scrollHeight;
}

function createTokenLabel(span) {
  const label = document.createElement("bdi"); // bidi isolation keeps a right-to-left label before its percentage
  label.textContent = span.textContent.replaceAll("\n", "↵").trim().replace(/^\u200c$/, "ZWNJ") || "␣";
  return label;
}

// Decodes one row of the attention matrix, which is stored as one byte per weight: round(255 * sqrt(weight)).
function decodeWeightRow(encodedWeights, rowIndex, rowLength) {
  const row = atob(encodedWeights).slice(rowIndex * rowLength, (rowIndex + 1) * rowLength);
  return Array.from(row, (byte) => (byte.charCodeAt(0) / QUANTIZATION_SCALE) ** 2);
}

// Highlights the attention weights of one query token. `queryIndex` defaults to the selected token, or to the last
// token if the text has changed.
function highlightAttention(queryIndex) {
  const container = document.querySelector("#attention .tokens");
  if (!container) return;
  const spans = [...container.querySelectorAll("span")];
  const hasTextChanged = selectedQuery.text !== container.textContent;
  queryIndex ??= hasTextChanged ? spans.length - 1 : selectedQuery.index;
  queryIndex = Math.max(0, Math.min(queryIndex, spans.length - 1));
  selectedQuery = { text: container.textContent, index: queryIndex };
  if (hasTextChanged) container.scrollTop = container.scrollHeight;

  const weights = decodeWeightRow(container.dataset.weights, queryIndex, spans.length);
  const maxWeight = Math.max(...weights) || 1;
  spans.forEach((span, index) => {
    span.style.setProperty("--relative-weight", weights[index] / maxWeight);
    span.toggleAttribute("data-selected", index === queryIndex);
  });
  const rankedIndices = [...weights.keys()].filter((index) => weights[index]).sort((a, b) => weights[b] - weights[a]);
  const topKeyNodes = rankedIndices.slice(0, TOP_KEY_COUNT).flatMap((index, rank) => {
    return [rank ? ", " : " ", createTokenLabel(spans[index]), `\u00a0${Math.round(100 * weights[index])}%`];
  });
  const queryLabel = createTokenLabel(spans[queryIndex]);
  document.querySelector("#attention .top-keys").replaceChildren(queryLabel, " attends most to", ...topKeyNodes);
}

// Not pointerover, which also fires when new text is rendered under a stationary pointer.
for (const eventType of ["pointermove", "click"]) {
  document.addEventListener(eventType, ({ target }) => {
    if (target.matches?.("#attention .tokens span:not([data-selected])")) {
      highlightAttention([...target.closest(".tokens").querySelectorAll("span")].indexOf(target));
    }
  });
}

document.addEventListener("keydown", (event) => {
  const offset = { ArrowUp: -1, ArrowLeft: -1, ArrowDown: 1, ArrowRight: 1 }[event.key];
  if (!offset || !event.target.matches("#attention .tokens")) return;
  event.preventDefault();
  const isMirrored = /Left|Right/.test(event.key) && event.target.matches(":dir(rtl)");
  highlightAttention(selectedQuery.index + (isMirrored ? -offset : offset));
  event.target.querySelector("[data-selected]").scrollIntoView({ block: "nearest" });
});

// Gradio re-renders a view in place, which removes the highlighting.
new MutationObserver(() => {
  markStaleViews();
  if (!document.querySelector("#attention [data-selected]")) highlightAttention();
}).observe(document.body, { subtree: true, childList: true, attributeFilter: ["data-inputs"] });
