// The layout of things that take time, such as blocks of the day plan, in lanes so that none covers another.

// Takes items with `from` and `to`, the ends of what is drawn. Returns them in order of `from`, each with its `lane`,
// which is the first that is free, and with `lanes`, the number that it and all that are chained to it need.
export function inLanes(items) {
  const placed = [];
  let chain = [];
  let laneEnds = [];
  for (const item of items.toSorted((one, other) => one.from - other.from)) {
    if (laneEnds.every((end) => end <= item.from)) [chain, laneEnds] = [[], []];
    const free = laneEnds.findIndex((end) => end <= item.from);
    const entry = { ...item, lane: free < 0 ? laneEnds.length : free, lanes: laneEnds.length };
    laneEnds[entry.lane] = item.to;
    chain.push(entry);
    placed.push(entry);
    if (free < 0) chain.forEach((each) => (each.lanes = laneEnds.length));
  }
  return placed;
}

// Returns the number of lanes that the result of `inLanes` needs, which is at least one.
export const laneCount = (placed) => placed.reduce((most, each) => Math.max(most, each.lanes), 1);
