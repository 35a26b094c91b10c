package io.dlqd.client;

import io.dlqd.client.HeldJobs.Outcome;
import java.util.List;
import java.util.Optional;
import java.util.function.Supplier;

/**
 * Makes publish calls obey one daemon's throttles. While dlqd cannot be reached, its throttles run out and every job
 * passes. One client serves all the threads of a program.
 *
 * <p>Problems that do not stop jobs are logged as warnings of the logger {@code io.dlqd.client}.
 */
public final class DlqdClient implements AutoCloseable {
  /** How often a waiting call is tried again. */
  private static final long RETRY_MILLIS = 20;

  private final Session session;

  /**
   * Connects in the background.
   *
   * @param url the address of dlqd
   * @param token a token with the producer scope, or null if dlqd needs none
   * @param source the only source whose throttles are obeyed, or null for all
   */
  public DlqdClient(String url, String token, String source) {
    session = new Session(url, token, source);
  }

  /** A client that {@code DLQD_SERVER} and {@code DLQD_TOKEN} configure. The default address is 127.0.0.1:7857. */
  public static DlqdClient fromEnvironment() {
    String url = System.getenv().getOrDefault("DLQD_SERVER", "");
    return new DlqdClient(url.isEmpty() ? "127.0.0.1:7857" : url, System.getenv("DLQD_TOKEN"), null);
  }

  /** Returns when the job may be published, and counts it as published. A held job waits briefly. */
  public void admit(Job job) {
    publish(job, Wait.BRIEFLY, () -> null);
  }

  /**
   * Calls {@code publish} when the job's turn has come or its wait is over. An interrupt also ends the wait, and the
   * thread stays interrupted.
   *
   * @throws ThrottledException if the job is still held after the wait, and {@code wait} asks for that
   */
  public <T> T publish(Job job, Wait wait, Supplier<T> publish) {
    offer(job).ifPresent(lease -> waitForTurn(job, lease, wait));
    return publishAndCount(job, publish);
  }

  /**
   * Calls {@code park} at once if the job is held back, and otherwise {@code publish}. If parking throws, it publishes.
   */
  public <T> T publishOrPark(Job job, Supplier<T> publish, Supplier<T> park) {
    Optional<Lease> heldBy = offer(job);
    if (heldBy.isPresent()) {
      try {
        T result = park.get();
        session.heldJobs.count(heldBy.get().scope(), Outcome.PARKED, 1);
        return result;
      } catch (RuntimeException error) {
        String message = "cannot park a job for " + job.queue() + ", so it is published";
        Session.LOG.log(System.Logger.Level.WARNING, message, error);
      }
    }
    return publishAndCount(job, publish);
  }

  /** The leases in force, as last heard. */
  public List<Lease> leases() {
    return session.gates.leases(Session.now());
  }

  /** Ends every wait, and sends the last report. A program can exit without it. */
  @Override
  public void close() {
    session.close();
  }

  private Optional<Lease> offer(Job job) {
    while (session.isStarting() && !Thread.currentThread().isInterrupted()) {
      pause();
    }
    session.heldJobs.useQueue(job.queue());
    return session.gates.offer(job, Session.now());
  }

  private void waitForTurn(Job job, Lease lease, Wait wait) {
    double deadline = Session.now() + wait.limit().toSeconds() + wait.limit().toNanosPart() / 1e9;
    Optional<Lease> stillHeldBy = Optional.of(lease);
    while (stillHeldBy.isPresent() && Session.now() < deadline && !Thread.currentThread().isInterrupted()) {
      pause();
      stillHeldBy = session.gates.retry(job, Session.now());
    }
    if (stillHeldBy.isPresent() && wait.then() == Wait.Then.THROW) {
      session.heldJobs.count(stillHeldBy.get().scope(), Outcome.REFUSED, 1);
      throw new ThrottledException(job, stillHeldBy.get());
    }
    if (!wait.limit().isZero()) {
      session.heldJobs.count(lease.scope(), Outcome.DELAYED, 1);
    }
  }

  private <T> T publishAndCount(Job job, Supplier<T> publish) {
    T result = publish.get();
    session.throughput.add(job);
    return result;
  }

  private static void pause() {
    try {
      Thread.sleep(RETRY_MILLIS);
    } catch (InterruptedException interrupted) {
      Thread.currentThread().interrupt();
    }
  }
}
