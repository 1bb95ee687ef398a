// Where a round's nodes go. The accepted path is a straight line, so that it reads as text.

/** Each node's {depth, row}. Row 0 is the path's, and no edges cross. Parents come first. */
export function placeNodes(nodes, path) {
  const places = [];
  const children = nodes.map(() => []);
  nodes.forEach(({ parent }, node) => {
    places.push({ depth: node ? places[parent].depth + 1 : 0, row: 0 });
    if (node) children[parent].push(node);
  });
  const heights = nodes.map(() => 0);
  for (let node = nodes.length - 1; node > 0; node--) {
    const { parent } = nodes[node];
    heights[parent] = Math.max(heights[parent], heights[node] + 1);
  }
  for (const siblings of children) siblings.sort((a, b) => heights[b] - heights[a]);

  const longestChain = (node) =>
    heights[node] ? [node, ...longestChain(children[node][0])] : [node];
  const freeRow = (chain, side) =>
    1 + Math.max(...chain.map((node) => side.taken[places[node].depth] ?? 0));

  // Branches that leave a chain later lie nearer to it, and earlier ones pass outside them.
  function placeBranches(chain, sides) {
    for (const node of chain.toReversed()) {
      for (const child of children[node].filter((child) => !chain.includes(child))) {
        const branch = longestChain(child);
        const [side] = sides.toSorted((a, b) => freeRow(branch, a) - freeRow(branch, b));
        const row = Math.max(freeRow(branch, side), Math.abs(places[node].row));
        for (const member of branch) {
          places[member].row = side.sign * row;
          side.taken[places[member].depth] = row;
        }
        placeBranches(branch, [side]);
      }
    }
  }
  placeBranches([0, ...path], [{ sign: 1, taken: [] }, { sign: -1, taken: [] }]);
  return places;
}

/** Each column's {line, x}: columns wrap into lines as words do. */
export function wrapColumns(widths, gap, room) {
  let line = 0;
  let x = 0;
  return widths.map((width, column) => {
    if (column && x + width + gap > room) [line, x] = [line + 1, gap];
    const place = { line, x };
    x += width + gap;
    return place;
  });
}
