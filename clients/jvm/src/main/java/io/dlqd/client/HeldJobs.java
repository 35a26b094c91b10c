package io.dlqd.client;

import java.util.EnumMap;
import java.util.HashMap;
import java.util.HashSet;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Set;

/** Counts held jobs by throttle, for {@code POST /v1/throttles/report}. Times are in seconds. */
final class HeldJobs {
  /** With nothing to count, a throttle is still reported this often, so that dlqd knows that this process listens. */
  private static final double HEARTBEAT_SECONDS = 5;
  /** The entries in one report. This keeps a report under dlqd's limit of 64 KiB. */
  private static final int MAX_ENTRIES = 150;
  /** The limit on the queues and on the throttles that are remembered. */
  private static final int MAX_NAMES = 5000;

  /** What happened to a held job. */
  enum Outcome { DEFERRED, DELAYED, PARKED, REFUSED }

  /** One throttle's counts. */
  record Entry(Lease.Scope scope, Map<Outcome, Long> counts) {
    Map<String, Object> toJson() {
      var fields = new HashMap<String, Object>(Map.of("source", scope.source(), "queue", scope.queue()));
      fields.put("job_type", scope.jobType());
      fields.put("version", scope.version());
      for (Outcome outcome : Outcome.values()) {
        fields.put(outcome.name().toLowerCase(Locale.ROOT), counts.getOrDefault(outcome, 0L));
      }
      return fields;
    }
  }

  private final Set<String> queues = new HashSet<>();
  private final Map<Lease.Scope, Entry> unsent = new LinkedHashMap<>();
  private Map<Lease.Scope, Double> lastHeartbeats = Map.of();

  /** Notes that this process publishes to a queue, and so listens to its throttles. */
  synchronized void useQueue(String queue) {
    if (queues.size() < MAX_NAMES) {
      queues.add(queue);
    }
  }

  synchronized void count(Lease.Scope scope, Outcome outcome, long jobs) {
    if (unsent.containsKey(scope) || unsent.size() < MAX_NAMES) {
      entryOf(scope).counts().merge(outcome, jobs, Long::sum);
    }
  }

  /** Returns the entries of the next report. {@code leases} are those in force. */
  synchronized List<Entry> take(List<Lease> leases, double now) {
    var heartbeats = new HashMap<Lease.Scope, Double>();
    for (Lease lease : leases) {
      if (!queues.contains(lease.scope().queue())) {
        continue;
      }
      double last = lastHeartbeats.getOrDefault(lease.scope(), Double.NEGATIVE_INFINITY);
      boolean isDue = now - last >= HEARTBEAT_SECONDS;
      if (isDue) {
        entryOf(lease.scope());
      }
      heartbeats.put(lease.scope(), isDue ? now : last);
    }
    lastHeartbeats = heartbeats;
    List<Entry> entries = unsent.values().stream().limit(MAX_ENTRIES).toList();
    entries.forEach(entry -> unsent.remove(entry.scope()));
    return entries;
  }

  /** Keeps the counts of a report that could not be sent. */
  synchronized void putBack(List<Entry> entries) {
    for (Entry entry : entries) {
      entry.counts().forEach((outcome, jobs) -> count(entry.scope(), outcome, jobs));
    }
  }

  private Entry entryOf(Lease.Scope scope) {
    return unsent.computeIfAbsent(scope, unused -> new Entry(scope, new EnumMap<>(Outcome.class)));
  }
}
