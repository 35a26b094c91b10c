package io.dlqd.client;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/** Counts published jobs. dlqd needs the counts to work out what share of jobs fail. Times are in seconds. */
final class Throughput {
  /** Job types beyond this limit are counted without a name. Queues beyond twice this limit are not counted. */
  private static final int MAX_KINDS = 1000;
  /** The events that are kept while dlqd cannot be reached. The oldest are dropped first. */
  private static final int MAX_UNSENT = 5000;
  /** The weight of the latest second in the moving average of a pace. */
  private static final double PACE_WEIGHT = 0.2;
  /** A kind of job is forgotten when its pace, in jobs a second, falls below this. */
  private static final double FORGOTTEN_PACE = 0.001;

  private final Map<Job, Kind> kinds = new HashMap<>();
  private List<Map<String, Object>> unsent = new ArrayList<>();
  private double lastTaken;

  /** The jobs of one queue, type and version. */
  private static final class Kind {
    long unreported;
    double pace;
  }

  Throughput(double now) {
    lastTaken = now;
  }

  synchronized void add(Job job) {
    Job key = kinds.containsKey(job) || kinds.size() < MAX_KINDS ? job : new Job(job.queue(), null);
    if (kinds.containsKey(key) || kinds.size() < 2 * MAX_KINDS) {
      kinds.computeIfAbsent(key, unused -> new Kind()).unreported++;
    }
  }

  /** The jobs a second in a scope. */
  synchronized double pace(Lease.Scope scope) {
    return kinds.keySet().stream().filter(scope::covers).mapToDouble(job -> kinds.get(job).pace).sum();
  }

  /** Returns the events that have not been sent yet, and starts a new count. */
  synchronized List<Map<String, Object>> take(double now) {
    double seconds = Math.max(now - lastTaken, 0.001);
    lastTaken = now;
    var events = unsent;
    unsent = new ArrayList<>();
    kinds.forEach((job, kind) -> {
      if (kind.unreported > 0) {
        var event = new HashMap<String, Object>(Map.of("type", "throughput", "queue", job.queue()));
        event.put("job_type", job.jobType());
        event.put("count", kind.unreported);
        events.add(event);
      }
      double weight = kind.pace > 0 ? PACE_WEIGHT : 1;
      kind.pace += weight * (kind.unreported / seconds - kind.pace);
      kind.unreported = 0;
    });
    kinds.values().removeIf(kind -> kind.pace < FORGOTTEN_PACE);
    return events;
  }

  /** Keeps events that could not be sent. They carry their time, or they would pass for a burst of jobs. */
  synchronized void putBack(List<Map<String, Object>> events, long epochMillis) {
    unsent = new ArrayList<>(events.subList(Math.max(events.size() - MAX_UNSENT, 0), events.size()));
    unsent.forEach(event -> event.putIfAbsent("at", epochMillis));
  }
}
