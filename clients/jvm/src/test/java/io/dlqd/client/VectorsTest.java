package io.dlqd.client;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.DynamicTest.dynamicTest;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.Stream;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.TestFactory;

/**
 * Runs the cases of clients/vectors.json, which the Node and Python clients run too, and the gates on a virtual clock.
 */
class VectorsTest {
  private final Map<?, ?> vectors;

  VectorsTest() throws IOException {
    vectors = (Map<?, ?>) Json.parse(Files.readString(Path.of("../vectors.json")));
  }

  @TestFactory
  Stream<DynamicTest> decisions() {
    return objects(vectors.get("decisions")).stream()
        .map(testCase -> dynamicTest((String) testCase.get("name"), () -> checkDecisions(testCase)));
  }

  @Test
  void onlyAListOfLeasesIsAcceptedAsAnAnswer() {
    for (var testCase : objects(vectors.get("answers"))) {
      String body = (String) testCase.get("body");
      if (testCase.get("leases") instanceof Double leases) {
        assertEquals(leases, Lease.parseAll(body).size(), body);
      } else {
        assertThrows(IllegalArgumentException.class, () -> Lease.parseAll(body), body);
      }
    }
  }

  @Test
  void aLoopThatWaitsForEachJobGoesOnAtTheShareOfItsFormerPace() {
    var gates = new Gates(scope -> 200, () -> 0);
    gates.update(leasesOf(List.of(Map.of("admit", 0.1, "ttl_seconds", 600))), 0);
    var job = new Job("jobs", "charge");
    int published = 0;
    for (double now = 0; now < 60; published++) {
      for (var heldBy = gates.offer(job, now); heldBy.isPresent(); heldBy = gates.retry(job, now)) {
        now += 0.02;
      }
    }
    assertEquals(0.1 * 200 * 60, published, 20);
  }

  @Test
  void countsStayExactAndBoundedWithEndlessJobTypes() {
    var throughput = new Throughput(0);
    for (int number = 0; number < 5000; number++) {
      throughput.add(new Job("jobs", "job-" + number));
    }
    var events = throughput.take(1);
    assertEquals(1001, events.size());
    assertEquals(5000, events.stream().mapToLong(event -> (Long) event.get("count")).sum());
  }

  private void checkDecisions(Map<?, ?> testCase) {
    var gates = new Gates(scope -> 0, () -> 0);
    var heldJobs = new HeldJobs();
    double now = 0;
    for (var step : objects(testCase.get("steps"))) {
      now = (Double) step.get("at_ms") / 1000;
      if (!(step.get("job") instanceof Map<?, ?> fields)) {
        gates.update(leasesOf(step.get("leases")), now);
        continue;
      }
      var job = new Job((String) fields.get("queue"), (String) fields.get("job_type"), (String) fields.get("version"));
      heldJobs.useQueue(job.queue());
      double passed = 0;
      for (int offered = 0; offered < (Double) step.get("times"); offered++) {
        var heldBy = gates.offer(job, now);
        heldBy.ifPresent(lease -> heldJobs.count(lease.scope(), HeldJobs.Outcome.REFUSED, 1));
        passed += heldBy.isPresent() ? 0 : 1;
      }
      assertEquals(step.get("passed"), passed, step.toString());
    }
    if (testCase.containsKey("report")) {
      var entries = heldJobs.take(gates.leases(now), now).stream().map(HeldJobs.Entry::toJson).toList();
      assertEquals(testCase.get("report"), Json.parse(Json.write(entries)));
    }
  }

  private List<Lease> leasesOf(Object changes) {
    var throttles = objects(changes).stream().map(change -> {
      var fields = new HashMap<Object, Object>((Map<?, ?>) vectors.get("lease_defaults"));
      fields.putAll(change);
      return fields;
    });
    return Lease.parseAll(Json.write(Map.of("throttles", throttles.toList())));
  }

  private static List<Map<?, ?>> objects(Object list) {
    return ((List<?>) list).stream().<Map<?, ?>>map(item -> (Map<?, ?>) item).toList();
  }
}
