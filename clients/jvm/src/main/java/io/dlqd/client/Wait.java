package io.dlqd.client;

import java.time.Duration;
import java.util.Objects;

/**
 * How long a held job waits for its turn, and what happens to it then.
 *
 * @param limit the longest wait
 * @param then what happens to a job that is still held after it
 */
public record Wait(Duration limit, Then then) {
  /** The default. It slows a loop that publishes to four jobs a second, and adds little to a web request. */
  public static final Wait BRIEFLY = new Wait(Duration.ofMillis(250), Then.PUBLISH);

  /** What happens to a job that can wait no longer. */
  public enum Then {
    /** The job is published. */
    PUBLISH,
    /** The caller gets a {@link ThrottledException}. */
    THROW
  }

  /** Checks the arguments. */
  public Wait {
    Objects.requireNonNull(then, "then");
    if (limit.isNegative()) {
      throw new IllegalArgumentException("the limit of a wait cannot be negative");
    }
  }
}
