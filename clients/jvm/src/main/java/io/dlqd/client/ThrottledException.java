package io.dlqd.client;

/** The job was not published. It is thrown only where the application chose {@link Wait.Then#THROW}. */
public final class ThrottledException extends RuntimeException {
  private static final long serialVersionUID = 1;

  private final transient Lease lease;

  ThrottledException(Job job, Lease lease) {
    super("a job in " + job.queue() + " is throttled: " + lease.reason());
    this.lease = lease;
  }

  /** The throttle that held the job back. */
  public Lease lease() {
    return lease;
  }
}
