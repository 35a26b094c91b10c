package io.dlqd.client;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.time.temporal.ChronoUnit;
import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.function.BooleanSupplier;
import java.util.logging.LogManager;
import java.util.regex.Pattern;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;

/**
 * The client against a stand-in for dlqd on loopback. tests/it/throttle runs it with the real one and a real broker.
 */
@Timeout(60)
class DlqdClientTest {
  private static final Job CHARGE = new Job("jobs", "charge");
  private static final Wait FOREVER = new Wait(ChronoUnit.FOREVER.getDuration(), Wait.Then.PUBLISH);

  private final List<String> posted = new CopyOnWriteArrayList<>();
  private volatile int status = 200;
  private volatile int ttlSeconds = 600;
  private HttpServer daemon;
  private DlqdClient client;

  /** The tests cause warnings on purpose. */
  @BeforeAll
  static void hideWarnings() {
    LogManager.getLogManager().reset();
  }

  @BeforeEach
  void start() throws IOException, InterruptedException {
    daemon = HttpServer.create(new InetSocketAddress("127.0.0.1", 0), 0);
    daemon.createContext("/", this::answer);
    daemon.start();
    client = new DlqdClient("127.0.0.1:" + daemon.getAddress().getPort(), "secret\n", null);
    waitUntil(() -> !client.leases().isEmpty());
  }

  @AfterEach
  void stop() {
    client.close();
    daemon.stop(0);
  }

  @Test
  void aHeldJobIsPublishedByDefaultAndEachOutcomeIsReportedOnce() {
    assertEquals("published", client.publish(CHARGE, Wait.BRIEFLY, () -> "published"));
    assertEquals("parked", client.publishOrPark(CHARGE, () -> "published", () -> "parked"));
    assertEquals("published", client.publishOrPark(new Job("jobs", "email"), () -> "published", () -> "parked"));
    var refuse = new Wait(Duration.ZERO, Wait.Then.THROW);
    var thrown = assertThrows(ThrottledException.class, () -> client.publish(CHARGE, refuse, () -> "published"));
    assertEquals("it fails", thrown.lease().reason());
    client.close();
    assertEquals(List.of(1, 1, 1, 2), List.of(sum("delayed"), sum("parked"), sum("refused"), sum("count")));
  }

  @Test
  void aJobWhoseParkingFunctionFailsIsPublished() {
    assertEquals("published", client.publishOrPark(CHARGE, () -> "published", () -> {
      throw new IllegalStateException("the disk is full");
    }));
  }

  @Test
  void anInterruptEndsTheWaitAndTheJobIsPublished() {
    Thread.currentThread().interrupt();
    assertEquals("published", client.publish(CHARGE, FOREVER, () -> "published"));
    assertTrue(Thread.interrupted());
  }

  @Test
  void whenDlqdFailsItsLeaseRunsOutAndReportsFollowLater() throws InterruptedException {
    ttlSeconds = 2;
    waitUntil(() -> client.leases().stream().anyMatch(lease -> lease.ttlSeconds() == 2));
    status = 503;
    client.admit(new Job("jobs", "email"));
    client.publish(CHARGE, FOREVER, () -> null);
    status = 200;
    waitUntil(() -> sum("count") == 2);
  }

  @Test
  void aWrongAddressIsNamedAtOnce() {
    assertThrows(IllegalArgumentException.class, () -> new DlqdClient("redis://127.0.0.1", null, null));
  }

  /** Answers every request at once with one lease, which pauses {@code charge} jobs. */
  private void answer(HttpExchange exchange) throws IOException {
    int code = "Bearer secret".equals(exchange.getRequestHeaders().getFirst("Authorization")) ? status : 401;
    String request = new String(exchange.getRequestBody().readAllBytes(), StandardCharsets.UTF_8);
    if (code == 200) {
      posted.add(request);
    }
    String body = """
        {"throttles": [{"source": "main", "queue": "jobs", "job_type": "charge", "admit": 0, "ttl_seconds": %d,
                        "reason": "it fails"}]}""".formatted(ttlSeconds);
    exchange.getResponseHeaders().add("dlqd-revision", "1");
    exchange.sendResponseHeaders(code, 0);
    exchange.getResponseBody().write(body.getBytes(StandardCharsets.UTF_8));
    exchange.close();
  }

  /** The sum of one field over everything that the client has posted. */
  private int sum(String field) {
    var values = Pattern.compile("\"" + field + "\":(\\d+)").matcher(String.join("", posted)).results();
    return values.mapToInt(value -> Integer.parseInt(value.group(1))).sum();
  }

  private static void waitUntil(BooleanSupplier done) throws InterruptedException {
    while (!done.getAsBoolean()) {
      Thread.sleep(10);
    }
  }
}
