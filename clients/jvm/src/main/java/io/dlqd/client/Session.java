package io.dlqd.client;

import java.io.IOException;
import java.net.URI;
import java.net.URLEncoder;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.UUID;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import java.util.stream.Collectors;

/**
 * A client's exchange with dlqd. Two background threads follow the leases and send the reports. Guarded calls read and
 * write only what is in memory here, so no job waits for a request.
 */
final class Session {
  static final System.Logger LOG = System.getLogger("io.dlqd.client");

  private static final String POLL_PATH = "/v1/throttles";
  /** The length of a long poll. It is under the idle timeout of most proxies. */
  private static final int POLL_SECONDS = 25;
  private static final Duration POLL_TIMEOUT = Duration.ofSeconds(35);
  /** The pause between polls, so that a server that answers at once cannot cause a busy loop. */
  private static final long POLL_GAP_MILLIS = 50;
  private static final long RETRY_MILLIS = 1000;
  /** The first jobs wait for dlqd's first answer until this long after the start. A JVM's first request is slow. */
  private static final double FIRST_ANSWER_SECONDS = 1;
  private static final long REPORT_INTERVAL_MILLIS = 1000;
  private static final Duration REPORT_TIMEOUT = Duration.ofSeconds(5);

  final Throughput throughput = new Throughput(now());
  final HeldJobs heldJobs = new HeldJobs();
  final Gates gates = new Gates(throughput::pace, Math::random);

  private final String url;
  private final String token;
  private final String source;
  private final String id = UUID.randomUUID().toString();
  private final HttpClient http = HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();
  private final double startedAt = now();
  private final CountDownLatch closed = new CountDownLatch(1);
  private final Thread poller = new Thread(this::followLeases, "dlqd-leases");
  private final Thread reporter = new Thread(this::keepReporting, "dlqd-reports");
  /** The paths whose latest request failed. */
  private final Set<String> failing = ConcurrentHashMap.newKeySet();
  private volatile boolean hasPolled;

  /** An answer that says that the request is wrong. Sending it again would not help. */
  private static final class RefusedRequest extends IOException {
    private static final long serialVersionUID = 1;

    RefusedRequest(String message) {
      super(message);
    }
  }

  Session(String url, String token, String source) {
    this.url = (url.contains("://") ? url : "http://" + url).replaceFirst("/$", "");
    if (!this.url.matches("https?://.+") || URI.create(this.url).getHost() == null) {
      throw new IllegalArgumentException("url must be an http or https address");
    }
    // A token that is read from a file often ends with a line break.
    this.token = token == null ? "" : token.strip();
    this.source = source;
    for (Thread thread : List.of(poller, reporter)) {
      thread.setDaemon(true);
      thread.start();
    }
  }

  /** A time in seconds that does not follow changes of the system's clock. */
  static double now() {
    return System.nanoTime() / 1e9;
  }

  /** Whether it is worth waiting a moment for dlqd's first answer. Otherwise a short program is never throttled. */
  boolean isStarting() {
    return !hasPolled && now() - startedAt < FIRST_ANSWER_SECONDS;
  }

  /** Ends the leases, and waits a short time for the last report. */
  void close() {
    closed.countDown();
    poller.interrupt();
    try {
      reporter.join(REPORT_TIMEOUT.toMillis());
    } catch (InterruptedException interrupted) {
      Thread.currentThread().interrupt();
    }
  }

  private void followLeases() {
    String revision = "";
    try {
      do {
        revision = poll(revision);
        hasPolled = true;
      } while (!closed.await(revision.isEmpty() ? retryMillis() : POLL_GAP_MILLIS, TimeUnit.MILLISECONDS));
    } catch (InterruptedException closing) {
      Thread.currentThread().interrupt();
    } finally {
      gates.update(List.of(), now());
    }
  }

  /** A random time, so that producers do not all return at the same moment after dlqd restarts. */
  private static long retryMillis() {
    return (long) (RETRY_MILLIS * (0.5 + Math.random()));
  }

  /** Returns the revision of the answer, or an empty one if there was no answer. */
  private String poll(String revision) throws InterruptedException {
    String after = URLEncoder.encode(revision, StandardCharsets.UTF_8);
    String query = "?producer=" + id + "&wait=" + POLL_SECONDS + "&after=" + after;
    try {
      var answer = send(HttpRequest.newBuilder(URI.create(url + POLL_PATH + query)), POLL_TIMEOUT);
      var leases = Lease.parseAll(answer.body()).stream();
      gates.update(leases.filter(lease -> source == null || source.equals(lease.scope().source())).toList(), now());
      failing.remove(POLL_PATH);
      return answer.headers().firstValue("dlqd-revision").orElse("");
    } catch (IOException | RuntimeException error) {
      noteFailure(POLL_PATH, error);
      return "";
    }
  }

  private void keepReporting() {
    try {
      boolean isLast = false;
      while (!isLast) {
        isLast = closed.await(REPORT_INTERVAL_MILLIS, TimeUnit.MILLISECONDS);
        report();
      }
    } catch (InterruptedException interrupted) {
      Thread.currentThread().interrupt();
    }
  }

  private void report() throws InterruptedException {
    long takenAt = System.currentTimeMillis();
    var events = throughput.take(now());
    if (!events.isEmpty()) {
      String body = events.stream().map(Json::write).collect(Collectors.joining("\n"));
      post("/v1/events", body, () -> throughput.putBack(events, takenAt));
    }
    var entries = heldJobs.take(gates.leases(now()), now());
    if (!entries.isEmpty()) {
      var report = Map.of("producer", id, "throttles", entries.stream().map(HeldJobs.Entry::toJson).toList());
      post("/v1/throttles/report", Json.write(report), () -> heldJobs.putBack(entries));
    }
  }

  private void post(String path, String body, Runnable keepForRetry) throws InterruptedException {
    try {
      var request = HttpRequest.newBuilder(URI.create(url + path)).POST(HttpRequest.BodyPublishers.ofString(body));
      send(request, REPORT_TIMEOUT);
      failing.remove(path);
    } catch (IOException | RuntimeException error) {
      if (!(error instanceof RefusedRequest)) {
        keepForRetry.run();
      }
      noteFailure(path, error);
    }
  }

  /** The request's own timeout ends at the headers. This one covers the body too. */
  private HttpResponse<String> send(HttpRequest.Builder request, Duration timeout)
      throws IOException, InterruptedException {
    if (!token.isEmpty()) {
      request.header("Authorization", "Bearer " + token);
    }
    var exchange = http.sendAsync(request.build(), HttpResponse.BodyHandlers.ofString());
    try {
      var answer = exchange.get(timeout.toMillis(), TimeUnit.MILLISECONDS);
      if (answer.statusCode() < 300) {
        return answer;
      }
      String start = answer.body().substring(0, Math.min(answer.body().length(), 300));
      String message = "it answered " + answer.statusCode() + " " + start;
      throw answer.statusCode() < 500 ? new RefusedRequest(message) : new IOException(message);
    } catch (ExecutionException failed) {
      throw new IOException(failed.getCause());
    } catch (TimeoutException late) {
      throw new IOException("it did not answer in time", late);
    } finally {
      exchange.cancel(true);
    }
  }

  /** Warns only of the first failure, until everything works again. */
  private void noteFailure(String path, Exception error) {
    boolean isFirst = failing.isEmpty();
    failing.add(path);
    if (isFirst && closed.getCount() > 0) {
      String host = URI.create(url).getHost();
      LOG.log(System.Logger.Level.WARNING, "cannot use " + path + " of dlqd at " + host + ": " + error.getMessage());
    }
  }
}
