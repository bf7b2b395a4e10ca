// Turns readings of the server's counters into what happened between them.

const KEPT_S = 180;
const RECENT_S = 10;
const COUNTERS = ["ok", "failed", "faults", "total_s", "queue_s", "run_s", "rows", "runs", "tokens"];

/** What some calls added to the counters in `span` seconds. A span of 0 is a time that nobody watched. */
class Tally {
  constructor(span, scale) {
    Object.assign(this, { span, scale, buckets: {} });
    for (const name of COUNTERS) this[name] = 0;
  }

  add(other, sign = 1) {
    if (!other) return this;
    for (const name of COUNTERS) this[name] += sign * other[name];
    for (const [at, count] of Object.entries(other.buckets)) this.buckets[at] = (this.buckets[at] ?? 0) + sign * count;
    return this;
  }

  /** The middle of the bucket that holds the call of that rank. */
  quantile(share) {
    let left = share * this.ok;
    for (const [at, count] of Object.entries(this.buckets)) {
      if (count && left <= count) return this.scale.first_s * this.scale.growth ** (at - 0.5);
      left -= count;
    }
    return NaN;
  }
}

export class Traffic {
  #last = null;
  #intervals = [];
  #unanswered = new Map();

  /** Readings are meant to be `period` seconds apart. What happened in a much longer gap is not shown as recent. */
  record({ clock, host, buckets: scale, servables }, period = 1) {
    const last = this.#last?.host === host && clock > this.#last.clock ? this.#last : null;
    this.#last = { clock, host, scale, servables: new Map(servables.map((each) => [each.name, each])) };
    const span = last && clock - last.clock <= Math.max(RECENT_S, 3 * period) ? clock - last.clock : 0;
    const interval = { clock, all: new Tally(span, scale), changes: new Map() };
    const unanswered = new Map();
    for (const { name, counters, loads } of servables) {
      const before = last?.servables.get(name);
      const [changes, total] = [{}, new Tally(span, scale)];
      for (const [version, now] of Object.entries(counters)) {
        const change = new Tally(span, scale).add(now).add(before?.counters[version], -1);
        const wasReset = COUNTERS.some((counter) => change[counter] < -1e-6);
        if (!wasReset && (change.ok || change.failed || change.tokens)) total.add((changes[version] = change));
      }
      const earlier = before?.loads === loads ? this.#unanswered.get(name) : null;
      if (!total.ok && (total.failed || earlier)) unanswered.set(name, new Tally(0, scale).add(total).add(earlier));
      if (!span || !Object.keys(changes).length) continue;
      interval.all.add(total);
      interval.changes.set(name, changes);
    }
    this.#unanswered = unanswered;
    this.#intervals = last ? [...this.#intervals.filter((each) => each.clock > clock - KEPT_S), interval] : [];
  }

  /** A tally for each interval, with its `age`. No name means every servable, and no version all of them. */
  history(name, version, seconds = KEPT_S) {
    const { clock: now, scale } = this.#last;
    return this.#intervals
      .filter(({ clock }) => clock > now - seconds)
      .map(({ clock, all, changes }) => {
        const tally = Object.assign(new Tally(all.span, scale), { age: now - clock });
        if (name === undefined) return tally.add(all);
        const versions = changes.get(name) ?? {};
        for (const each of version === undefined ? Object.values(versions) : [versions[version]]) tally.add(each);
        return tally;
      });
  }

  recent(name, version) {
    const sum = new Tally(0, this.#last.scale);
    for (const tally of this.history(name, version, RECENT_S)) sum.add(tally).span += tally.span;
    return sum;
  }

  /** The calls that have failed since one was answered, or since its last load. */
  sinceLastAnswer(name) {
    return this.#unanswered.get(name) ?? new Tally(0, this.#last.scale);
  }
}
