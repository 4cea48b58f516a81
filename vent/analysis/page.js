// Renders the report's figures, and handles the controls that select the viewer's segment.
"use strict";

const getElement = (id) => document.getElementById(id);
const content = JSON.parse(getElement("content").textContent);
const PLOTLY_CONFIG = { responsive: true, displayModeBar: false };
// A media query in page.html sets this property.
const HAS_TOUCH = getComputedStyle(document.documentElement).getPropertyValue("--has-touch") !== "";
// The inverse of `escape_label` in figures.py.
const UNESCAPED_TEXT = { "&lt;": "<", "&gt;": ">", "&#36;": "$", "&amp;": "&" };
// Significant digits in the value tables. Coordinates and the viewer's values are exact.
const ROUNDED_DIGIT_COUNT = 6;
const EXACT_DIGIT_COUNT = 17;

// Appends a new element to `parent` and returns it. Callers set `textContent`, never `innerHTML`.
function appendElement(parent, tagName, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tagName), properties));
}

// Returns a number or an escaped Plotly label as plain text, or "" for null.
function formatValue(value, digitCount = EXACT_DIGIT_COUNT) {
  if (typeof value === "number") {
    return String(Number.isInteger(value) ? value : Number(value.toPrecision(digitCount)));
  }
  return (value ?? "").replace(/&(lt|gt|#36|amp);/g, (entity) => UNESCAPED_TEXT[entity]);
}

// Returns the headings and the rows of a table with a column for each trace name, and a row for
// each coordinate. `layout.meta.customdata` is the heading of a second key in the traces' customdata.
function tabulateTraces(traces, layout, digitCount) {
  const isHorizontal = traces[0]?.orientation === "h";
  const groupHeading = layout.meta?.customdata;
  const coordinateHeading = (isHorizontal ? layout.yaxis : layout.xaxis)?.title?.text;
  const keyHeadings = groupHeading ? [groupHeading, coordinateHeading] : [coordinateHeading];
  const names = [...new Set(traces.map((trace) => trace.name))];
  // A date axis requires a date, so a time of day has a placeholder for it.
  const datePrefix = layout.xaxis?.tickformat?.startsWith("%H") ? "1970-01-01 " : "";
  const formatKey = (value) => formatValue(value).replace(datePrefix, "");
  const rowsByKey = new Map();
  for (const trace of traces) {
    const [coordinates, values] = isHorizontal ? [trace.y, trace.x] : [trace.x, trace.y];
    const margins = trace.error_x?.array;
    const countsByKey = new Map(); // Steps with equal times get separate rows.
    values.forEach((value, pointIndex) => {
      const coordinate = coordinates ? coordinates[pointIndex] : trace.x0 + pointIndex;
      if (coordinate === null) return; // It separates two curves of one trace.
      const keys = groupHeading ? [trace.customdata[pointIndex], coordinate] : [coordinate];
      const baseKey = JSON.stringify(keys);
      countsByKey.set(baseKey, (countsByKey.get(baseKey) ?? 0) + 1);
      const key = baseKey + countsByKey.get(baseKey);
      if (!rowsByKey.has(key)) rowsByKey.set(key, [...keys.map(formatKey), ...names.map(() => "")]);
      let text = formatValue(value, digitCount);
      if (margins?.[pointIndex]) text += ` ± ${formatValue(margins[pointIndex], digitCount)}`;
      if (trace.text) text += ` (${trace.text[pointIndex]})`;
      rowsByKey.get(key)[keys.length + names.indexOf(trace.name)] = text;
    });
  }
  return [[...keyHeadings, ...names].map((heading) => formatValue(heading)), ...rowsByKey.values()];
}

// Returns the headings and the rows of a heatmap's customdata.
function tabulateHeatmap({ x, y, customdata }, layout) {
  const rows = customdata.map((values, rowIndex) => [y[rowIndex], ...values]);
  return [[layout.meta.corner, ...x], ...rows].map((row) => row.map((value) => formatValue(value)));
}

function renderValueTable(container, allTraces, layout, digitCount) {
  const traces = allTraces.filter((trace) => trace.hoverinfo !== "skip");
  const isHeatmap = traces[0]?.type === "heatmap";
  const rows = isHeatmap ? tabulateHeatmap(traces[0], layout) : tabulateTraces(traces, layout, digitCount);
  container.replaceChildren();
  const table = appendElement(container, "table");
  rows.forEach((texts, rowIndex) => {
    const row = appendElement(table, "tr");
    for (const textContent of texts) appendElement(row, rowIndex ? "td" : "th", { textContent });
  });
}

// Creates a chart with a legend of checkboxes and a value table, all keyboard-accessible.
// Returns its render function, which takes optional updates to the traces and the title.
function createChart(container, { data: traces, layout }, digitCount = ROUNDED_DIGIT_COUNT) {
  const caption = appendElement(container, "figcaption"); // Unlike Plotly's title, it wraps.
  const plot = appendElement(container, "div", { className: "plot", style: `height: ${layout.height}px` });
  const legend = appendElement(container, "div", { className: "legend" });
  const details = appendElement(container, "details");
  appendElement(details, "summary", { textContent: "Values" });
  const tableContainer = appendElement(details, "div");

  function updateValueTable() {
    if (details.open) renderValueTable(tableContainer, traces, layout, digitCount);
  }

  function renderChart(getTraceUpdate = () => ({}), title = layout.title.text) {
    traces.forEach((trace, traceIndex) => Object.assign(trace, getTraceUpdate(traceIndex)));
    layout.title.text = title;
    caption.textContent = formatValue(title);
    updateValueTable();
    const layoutOverrides = {
      title: {},
      margin: { ...layout.template.layout.margin, t: 16 },
      showlegend: false,
      dragmode: HAS_TOUCH ? false : "zoom", // On a touch screen, a swipe scrolls the page.
    };
    return Plotly.react(plot, structuredClone(traces), { ...structuredClone(layout), ...layoutOverrides }, PLOTLY_CONFIG);
  }

  details.ontoggle = updateValueTable;
  for (const trace of traces.filter((item) => layout.showlegend && item.showlegend !== false)) {
    const label = appendElement(legend, "label");
    if (trace.hoverinfo === "skip" && !trace.legendgroup) {
      // The entry controls no trace: it names the color of a class.
      appendElement(label, "span", { className: "swatch", style: `background: ${trace.marker.color}` });
      label.append(formatValue(trace.name));
      continue;
    }
    const style = `accent-color: ${trace.marker.color}`;
    const checkbox = appendElement(label, "input", { type: "checkbox", checked: !trace.visible, style });
    label.append(formatValue(trace.name));
    const isInGroup = (other) => other === trace || (trace.legendgroup && other.legendgroup === trace.legendgroup);
    checkbox.onchange = () => renderChart((index) => (isInGroup(traces[index]) ? { visible: checkbox.checked } : {}));
  }
  return renderChart;
}

// Returns a comparator by loss: ascending if `direction` is 1, descending if -1. Nulls sort last.
function createLossComparator(direction) {
  return (left, right) => {
    if (left.loss === null || right.loss === null) {
      return Number(left.loss === null) - Number(right.loss === null);
    }
    return direction * (left.loss - right.loss);
  };
}

function quoteShellArgument(argument) {
  return /^[\w.-]+$/.test(argument) ? argument : `'${argument.replaceAll("'", "'\\''")}'`;
}

async function initializeViewer({ figure, segments, initialId, noun, breakdownName, addSequenceCommand }) {
  const categorySelect = getElement("category");
  const orderSelect = getElement("order");
  const segmentSelect = getElement("segment");
  const renderChart = createChart(getElement("viewer"), figure, EXACT_DIGIT_COUNT);
  const getUrlFragment = (segment) => `#${encodeURIComponent(segment.id)}/${segment.x0}`;
  const findById = (id) => segments.find((segment) => segment.id === id);
  const comparators = {
    worst: createLossComparator(-1),
    best: createLossComparator(1),
    id: () => 0, // `segments` is already in this order, and the sort is stable.
  };
  let listedSegments = [];

  function showSegment(index, shouldUpdateUrl = true) {
    const segment = listedSegments[index];
    segmentSelect.selectedIndex = index;
    getElement("message").textContent = "";
    getElement("previous").disabled = index === 0;
    getElement("next").disabled = index === listedSegments.length - 1;
    if (shouldUpdateUrl) history.replaceState(null, "", getUrlFragment(segment)); // A reload restores it.
    return renderChart((traceIndex) => {
      if (traceIndex >= segment.y.length) return {}; // a legend entry
      const valueKey = figure.data[traceIndex].type === "heatmap" ? "z" : "y";
      return { [valueKey]: segment.y[traceIndex], x: segment.x, x0: segment.x0 };
    }, segment.title);
  }

  // Filters and sorts the options, and shows `selectedSegment` if it is listed, or else the first.
  function updateSegmentList(selectedSegment, shouldUpdateUrl = true) {
    listedSegments = segments.filter((segment) => !categorySelect.value || segment.category === categorySelect.value);
    listedSegments.sort(comparators[orderSelect.value]);
    segmentSelect.replaceChildren(...listedSegments.map((segment) => new Option(segment.label)));
    return showSegment(Math.max(listedSegments.indexOf(selectedSegment), 0), shouldUpdateUrl);
  }

  // Shows `segment`, or if it is undefined, explains that the page lacks the sequence `id`.
  async function showSearchResult(segment, id) {
    if (segment) {
      if (!listedSegments.includes(segment)) categorySelect.value = "";
      return updateSegmentList(segment);
    }
    let message = "This page does not include that segment.";
    if (addSequenceCommand && !findById(id)) {
      message = `This page does not include ${noun} ${id}. To add it, run: ${addSequenceCommand} ${quoteShellArgument(id)}`;
    }
    getElement("message").textContent = message;
  }

  // Shows the segment that a URL fragment of the form #ID/STEP names.
  async function showLinkedSegment() {
    const [, encodedId, step] = /^#(.*)\/(\d+)$/.exec(location.hash) ?? [];
    if (step === undefined) return; // The fragment is empty, or names a section.
    const id = new URLSearchParams(`id=${encodedId}`).get("id"); // It never throws, unlike decodeURIComponent.
    await showSearchResult(segments.find((segment) => segment.id === id && segment.x0 === Number(step)), id);
    getElement("controls").scrollIntoView();
  }

  addEventListener("hashchange", showLinkedSegment);
  getElement("controls").onsubmit = (event) => {
    event.preventDefault();
    const query = getElement("sequence-id").value;
    if (query.trim()) showSearchResult(findById(query) ?? findById(query.trim()), query);
  };
  const categories = [...new Set(segments.map((segment) => segment.category))];
  categories.sort(new Intl.Collator("en", { numeric: true }).compare);
  categorySelect.append(new Option("any", ""), ...categories.map((name) => new Option(name, name)));
  getElement("breakdown").textContent = breakdownName;
  categorySelect.parentElement.hidden = !breakdownName;
  getElement("search").hidden = !addSequenceCommand;
  getElement("controls").hidden = false;
  orderSelect.disabled = segments.every((segment) => segment.loss === null);
  orderSelect.value = orderSelect.disabled ? "id" : "worst";
  categorySelect.onchange = () => updateSegmentList();
  orderSelect.onchange = () => updateSegmentList();
  segmentSelect.onchange = () => showSegment(segmentSelect.selectedIndex);
  getElement("previous").onclick = () => showSegment(segmentSelect.selectedIndex - 1);
  getElement("next").onclick = () => showSegment(segmentSelect.selectedIndex + 1);
  await updateSegmentList(findById(initialId), false);
  await showLinkedSegment();
}

async function renderPage() {
  const containers = document.querySelectorAll(".figures figure");
  const renderFunctions = content.figures.map((figure, index) => createChart(containers[index], figure));
  for (const renderChart of renderFunctions) {
    await renderChart();
    await new Promise((resolve) => setTimeout(resolve)); // Yield, so the browser paints and handles input.
  }
  if (content.viewer) await initializeViewer(content.viewer);
  document.body.setAttribute("data-drawn", "");
}

renderPage();
