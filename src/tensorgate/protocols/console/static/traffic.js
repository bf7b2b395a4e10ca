// Turns readings of the server's counters into what happened between them.

export const KEPT_S = 180;
const RECENT_S = 10;
const COUNTERS = ["ok", "failed", "total_s", "queue_s", "run_s", "rows", "runs", "tokens"];

/** What some calls added to the counters in `span` seconds. */
class Tally {
  constructor(span, bounds) {
    Object.assign(this, { span, bounds, buckets: {} });
    for (const name of COUNTERS) this[name] = 0;
  }

  add(other, sign = 1) {
    if (!other) return this;
    for (const name of COUNTERS) this[name] += sign * other[name];
    for (const [at, count] of Object.entries(other.buckets)) this.buckets[at] = (this.buckets[at] ?? 0) + sign * count;
    return this;
  }

  /** As Prometheus estimates it: calls are taken to be spread evenly over their bucket. */
  quantile(share) {
    if (this.ok === 1) return this.total_s;
    let left = share * this.ok;
    for (const [at, count] of Object.entries(this.buckets)) {
      if (count && left <= count) {
        const low = this.bounds[at - 1] ?? 0;
        return low + ((this.bounds[at] ?? low) - low) * (left / count);
      }
      left -= count;
    }
    return NaN;
  }
}

export class Traffic {
  #last = null;
  #intervals = [];

  record({ clock, host, second_bounds: bounds, servables }) {
    const counters = new Map(servables.map(({ name, counters }) => [name, counters]));
    const last = this.#last;
    this.#last = { clock, host, bounds, counters };
    if (last?.host !== host || clock <= last.clock) {
      this.#intervals = [];
      return;
    }
    const tally = () => new Tally(clock - last.clock, bounds);
    const interval = { clock, all: tally(), changes: new Map() };
    for (const [name, versions] of counters) {
      const changes = {};
      for (const [version, now] of Object.entries(versions)) {
        const change = tally().add(now).add(last.counters.get(name)?.[version], -1);
        const wasReset = COUNTERS.some((counter) => change[counter] < -1e-6);
        if (wasReset || !(change.ok || change.failed || change.tokens)) continue;
        interval.all.add((changes[version] = change));
        interval.changes.set(name, changes);
      }
    }
    this.#intervals = [...this.#intervals.filter((each) => each.clock > clock - KEPT_S), interval];
  }

  /** A tally for each interval, with its `age`. No name means every servable, and no version all of them. */
  history(name, version, seconds = KEPT_S) {
    const { clock: now, bounds } = this.#last;
    return this.#intervals
      .filter(({ clock }) => clock > now - seconds)
      .map(({ clock, all, changes }) => {
        const tally = Object.assign(new Tally(all.span, bounds), { age: now - clock });
        if (name === undefined) return tally.add(all);
        const versions = changes.get(name) ?? {};
        for (const each of version === undefined ? Object.values(versions) : [versions[version]]) tally.add(each);
        return tally;
      });
  }

  recent(name, version) {
    const sum = new Tally(0, this.#last.bounds);
    for (const tally of this.history(name, version, RECENT_S)) sum.add(tally).span += tally.span;
    return sum;
  }
}
