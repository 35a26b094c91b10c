package io.dlqd.client;

import java.util.List;
import java.util.Map;

/**
 * One entry of {@code GET /v1/throttles}. It says what share of some jobs to let through, for a limited time.
 *
 * @param scope the jobs that it is for
 * @param admit the share of them to let through, from 0 to 1
 * @param ttlSeconds how long it lasts unless dlqd renews it
 * @param reason why dlqd throttles these jobs
 */
public record Lease(Scope scope, double admit, double ttlSeconds, String reason) {
  /** The jobs that a lease is for. A job type or version of null means all. */
  public record Scope(String source, String queue, String jobType, String version) {
    /** Whether a job is one of them. dlqd calls the type of a job that has none "unknown". */
    boolean covers(Job job) {
      return queue.equals(job.queue())
          && (jobType == null || jobType.equals(job.jobType() == null ? "unknown" : job.jobType()))
          && (version == null || version.equals(job.version()));
    }
  }

  /** Reads the body of {@code GET /v1/throttles}. It throws for anything else, such as a proxy's error page. */
  static List<Lease> parseAll(String body) {
    if (Json.parse(body) instanceof Map<?, ?> answer && answer.get("throttles") instanceof List<?> entries) {
      return entries.stream().map(Lease::parse).toList();
    }
    throw new IllegalArgumentException("its answer is not a list of throttles");
  }

  private static Lease parse(Object entry) {
    if (entry instanceof Map<?, ?> fields
        && fields.get("source") instanceof String source
        && fields.get("queue") instanceof String queue
        && fields.get("admit") instanceof Double admit
        && fields.get("ttl_seconds") instanceof Double ttlSeconds
        && admit >= 0) {
      var scope = new Scope(source, queue, (String) fields.get("job_type"), (String) fields.get("version"));
      return new Lease(scope, admit, ttlSeconds, fields.get("reason") instanceof String reason ? reason : "");
    }
    throw new IllegalArgumentException("its answer holds something that is not a throttle");
  }
}
