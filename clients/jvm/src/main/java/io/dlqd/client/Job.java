package io.dlqd.client;

/**
 * What a throttle is matched against. The names must be those that dlqd shows for the job's dead letters.
 *
 * @param queue the queue or topic that the job is published to
 * @param jobType the job's type, or null if it has none
 * @param version the version of the job's producer or schema, or null if it has none
 */
public record Job(String queue, String jobType, String version) {
  /** Checks that the job names a queue. */
  public Job {
    if (queue == null || queue.isEmpty()) {
      throw new IllegalArgumentException("a job needs the name of its queue");
    }
  }

  /** A job without a version. */
  public Job(String queue, String jobType) {
    this(queue, jobType, null);
  }
}
