// Draws one round's tree.

import { svg } from "./dom.js";
import { placeNodes, wrapColumns } from "./tree_layout.js";

const NODE_HEIGHT = 26;
const ROW_HEIGHTS = { least: 30, most: 42 };
const COLUMN_GAP = 20;
const LINE_GAP = 22;
const PADDING = 7;
const MARGIN = 2; // for strokes
const ZOOMS = [1.2, 1.1, 1, 0.95, 0.9, 0.85, 0.8];
const LONGEST_LABEL = 16;

const ruler = document.createElement("canvas").getContext("2d");

/** `context` is the text that the round starts from. */
export function drawTree(container, { nodes, path }, context) {
  const { fontSize, fontFamily } = getComputedStyle(container);
  ruler.font = `600 ${fontSize} ${fontFamily}`;
  const boxes = placeNodes(nodes, path).map((place, node) => {
    const label = node ? shorten(name(nodes[node])) : context;
    return { ...place, label, width: Math.max(24, ruler.measureText(label).width + 2 * PADDING) };
  });
  const { width, height, zoom } = fit(boxes, container.clientWidth, container.clientHeight);

  const kept = new Set(path);
  const fate = (node) => (!node ? "root" : kept.has(node) ? "kept" : "rejected");
  const marks = (node) => ({ "data-origin": nodes[node].origin, "data-fate": fate(node) });
  const edges = [...nodes.keys()]
    .slice(1)
    .sort((a, b) => kept.has(a) - kept.has(b))
    .map((node) => svg("path", { ...marks(node), d: edge(boxes[nodes[node].parent], boxes[node]) }));
  const shapes = boxes.map(({ x, y, width, label }, node) =>
    svg(
      "g",
      { ...marks(node), transform: `translate(${x} ${y})` },
      svg("title", {}, node ? `${name(nodes[node])} (${fate(node)})` : "The text so far"),
      svg("rect", { y: -NODE_HEIGHT / 2, width, height: NODE_HEIGHT, rx: 6 }),
      svg("text", { x: width / 2 }, label),
    ),
  );
  const description = `Kept: ${path.map((node) => nodes[node].text).join("")}`;
  const size = { width: zoom * width, height: zoom * height, viewBox: `0 0 ${width} ${height}` };
  const attributes = { ...size, role: "img", "aria-label": description };
  container.replaceChildren(svg("svg", attributes, ...edges, ...shapes));
  container.scrollTop = zoom * boxes[0].y - container.clientHeight / 2; // a tall tree scrolls
}

/** Positions the boxes at the largest zoom that takes no more lines than the smallest does. */
function fit(boxes, roomAcross, roomDown) {
  const at = (zoom) => ({ zoom, ...position(boxes, roomAcross / zoom, roomDown / zoom) });
  const { lines } = at(ZOOMS.at(-1));
  const fits = (size) => size.lines === lines && size.zoom * size.height <= roomDown;
  return at(ZOOMS.find((zoom) => fits(at(zoom))) ?? ZOOMS.at(-1));
}

/** Gives each box its line, x and y, and returns the size of the whole. */
function position(boxes, roomAcross, roomDown) {
  const widths = [];
  for (const { depth, width } of boxes) widths[depth] = Math.max(widths[depth] ?? 0, width);
  const columns = wrapColumns(widths, COLUMN_GAP, roomAcross - 2 * MARGIN);

  const lines = [];
  for (const box of boxes) {
    box.line = columns[box.depth].line;
    box.x = MARGIN + columns[box.depth].x;
    box.columnEnd = box.x + widths[box.depth];
    const { top = box.row, bottom = box.row } = lines[box.line] ?? {};
    lines[box.line] = { top: Math.min(top, box.row), bottom: Math.max(bottom, box.row) };
  }
  const rows = lines.reduce((sum, { top, bottom }) => sum + bottom - top + 1, 0);
  const fitting = Math.floor((roomDown - LINE_GAP * (lines.length - 1)) / rows);
  const rowHeight = Math.max(ROW_HEIGHTS.least, Math.min(ROW_HEIGHTS.most, fitting));

  let height = -LINE_GAP;
  for (const line of lines) {
    line.y = height + LINE_GAP + rowHeight * (0.5 - line.top);
    height += LINE_GAP + rowHeight * (line.bottom - line.top + 1);
  }
  for (const box of boxes) box.y = lines[box.line].y + rowHeight * box.row;
  const width = Math.max(...boxes.map((box) => box.columnEnd)) + COLUMN_GAP / 2 + MARGIN;
  return { width, height, lines: lines.length };
}

function edge(from, to) {
  const start = `M${from.x + from.width} ${from.y} H${from.columnEnd}`;
  const half = COLUMN_GAP / 2;
  if (from.line !== to.line) return `${start} h${half} M${to.x - half} ${to.y} H${to.x}`;
  const middle = from.columnEnd + half;
  return `${start} C${middle} ${from.y} ${middle} ${to.y} ${to.x} ${to.y}`;
}

/** A head that learns while serving could recite others' text, so its misses come without any. */
const name = ({ text }) => (text === null ? "•••" : visible(text));

/** A word's own leading space goes without saying. Other white space gets a sign. */
export function visible(text) {
  const signs = { " ": "·", "\n": "↵", "\t": "→" };
  return text.replace(/^ (?=\S)/, "").replace(/[ \p{Cc}\p{Cf}]/gu, (blank) => signs[blank] ?? "□");
}

function shorten(label) {
  const characters = [...label];
  if (characters.length <= LONGEST_LABEL) return label;
  return `${characters.slice(0, LONGEST_LABEL - 1).join("")}…`;
}
