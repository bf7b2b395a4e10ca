// Figures as people read them. A figure that does not exist, such as the mean of no calls, is a dash.

const tiny = new Intl.NumberFormat("en", { maximumSignificantDigits: 1 });
const short = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

export function number(value) {
  if (!Number.isFinite(value)) return "–";
  if (value < 0.1) return tiny.format(value);
  return (value < 100 ? short : whole).format(value);
}

export function duration(seconds) {
  if (!Number.isFinite(seconds)) return "–";
  if (seconds >= 1 || !seconds) return `${number(seconds)} s`;
  return seconds >= 1e-3 ? `${number(seconds * 1e3)} ms` : `${number(seconds * 1e6)} µs`;
}

export function bytes(size) {
  const power = [3, 2, 1].find((each) => size >= 1024 ** each) ?? 0;
  return `${number(size / 1024 ** power)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
