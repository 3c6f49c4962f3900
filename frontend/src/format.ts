/** Formats `probability` as a percentage that is never rounded to 0% or 100%. */
export function formatProbability(probability: number): string {
  return probability >= 0.995 ? ">99%" : probability < 0.005 ? "<1%" : `${Math.round(100 * probability)}%`;
}

export function formatCount(count: number, noun: string): string {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}
