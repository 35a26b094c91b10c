package io.dlqd.client;

import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.function.DoubleSupplier;
import java.util.function.ToDoubleFunction;

/** Decides which jobs pass under the leases in force. It does no I/O. The caller passes the time, in seconds. */
final class Gates {
  /** Unless the lease is a pause, one job passes this often, so that a rare job type still gets tried. */
  private static final double FLOOR_SECONDS = 10;
  /** The calls a second that are assumed of a producer that has been throttled since it started. */
  private static final double UNKNOWN_PACE = 10;
  /** Unused turns are kept for this long. That is enough to use them between retries, and too short for a burst. */
  private static final double SAVED_SECONDS = 0.1;

  private final ToDoubleFunction<Lease.Scope> paceOf;
  private final DoubleSupplier firstCredit;
  private Map<Lease.Scope, Gate> gates = Map.of();

  /**
   * Starts with no lease.
   *
   * @param paceOf gives the calls a second that a new lease covers
   * @param firstCredit is random, so that many short-lived processes together keep to the share
   */
  Gates(ToDoubleFunction<Lease.Scope> paceOf, DoubleSupplier firstCredit) {
    this.paceOf = paceOf;
    this.firstCredit = firstCredit;
  }

  /** Replaces the leases with dlqd's latest answer. */
  synchronized void update(List<Lease> leases, double now) {
    var updated = new LinkedHashMap<Lease.Scope, Gate>();
    for (Lease lease : leases) {
      Gate gate = gates.get(lease.scope());
      if (gate == null) {
        gate = new Gate(paceOf.applyAsDouble(lease.scope()), firstCredit.getAsDouble(), now);
      }
      gate.lease = lease;
      gate.expiresAt = now + lease.ttlSeconds();
      updated.put(lease.scope(), gate);
    }
    gates = updated;
  }

  /** The leases that have not run out. */
  synchronized List<Lease> leases(double now) {
    return gates.values().stream().filter(gate -> gate.expiresAt > now).map(gate -> gate.lease).toList();
  }

  /** Offers a new job. Returns the lease that holds it back, or nothing if it passes. */
  synchronized Optional<Lease> offer(Job job, double now) {
    Gate gate = strictest(job, now);
    return gate == null || gate.offer(now) ? Optional.empty() : Optional.of(gate.lease);
  }

  /** As {@link #offer}, for a job that is waiting. */
  synchronized Optional<Lease> retry(Job job, double now) {
    Gate gate = strictest(job, now);
    return gate == null || gate.retry(now) ? Optional.empty() : Optional.of(gate.lease);
  }

  private Gate strictest(Job job, double now) {
    Gate strictest = null;
    for (Gate gate : gates.values()) {
      boolean isStricter = strictest == null || gate.lease.admit() < strictest.lease.admit();
      if (isStricter && gate.expiresAt > now && gate.lease.scope().covers(job)) {
        strictest = gate;
      }
    }
    return strictest;
  }

  /** The token bucket of one lease. Each call earns {@code admit} of a turn, and a whole turn lets one call through. */
  private static final class Gate {
    Lease lease;
    double expiresAt;
    /** The calls a second before the throttle. */
    private final double pace;
    /** The calls that were made ahead of that pace. */
    private double surplus;
    private double credit;
    private double lastPassed;
    private double lastTick;

    Gate(double pace, double credit, double now) {
      this.pace = pace > 0 ? Math.max(pace, 1) : UNKNOWN_PACE;
      this.credit = credit;
      this.lastPassed = now;
      this.lastTick = now;
    }

    boolean offer(double now) {
      missingCalls(now);
      credit += lease.admit();
      surplus = Math.min(surplus + 1, 2 * pace);
      return takeTurn(now);
    }

    /** A caller that waits makes no calls meanwhile, so it earns credit for those. */
    boolean retry(double now) {
      credit += lease.admit() * missingCalls(now);
      credit = Math.min(credit, 1 + lease.admit() * pace * SAVED_SECONDS);
      return takeTurn(now);
    }

    /** Moves to {@code now}, and returns how many calls fewer than its former pace the producer has made. */
    private double missingCalls(double now) {
      double missing = pace * (now - lastTick) - surplus;
      surplus = Math.max(-missing, 0);
      lastTick = now;
      return Math.max(missing, 0);
    }

    private boolean takeTurn(double now) {
      boolean isOverdue = now - lastPassed >= FLOOR_SECONDS;
      if (lease.admit() == 0 || (credit < 1 && !isOverdue)) {
        return false;
      }
      credit = Math.max(credit - 1, 0);
      lastPassed = now;
      return true;
    }
  }
}
