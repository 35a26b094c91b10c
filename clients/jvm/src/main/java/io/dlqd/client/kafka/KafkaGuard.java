package io.dlqd.client.kafka;

import io.dlqd.client.DlqdClient;
import io.dlqd.client.Job;
import io.dlqd.client.Wait;
import java.lang.reflect.InvocationHandler;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Proxy;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.concurrent.Future;
import java.util.function.BiFunction;
import java.util.function.Function;
import org.apache.kafka.clients.producer.Callback;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.header.Header;

/**
 * Makes a Kafka {@code Producer} obey dlqd's throttles. By default, a held record waits briefly in {@code send} and is
 * then published. Set the options first, and then call {@link #wrap}.
 *
 * @param <K> the type of the records' keys
 * @param <V> the type of the records' values
 */
public final class KafkaGuard<K, V> {
  /** The headers from which dlqd takes a dead letter's job type, in its order. Without them, it takes the topic. */
  private static final List<String> JOB_TYPE_HEADERS = List.of("ce_type", "__TypeId__");

  private final DlqdClient client;
  private Function<ProducerRecord<K, V>, Job> describe = KafkaGuard::describeAsDlqdDoes;
  private Wait wait = Wait.BRIEFLY;
  private BiFunction<ProducerRecord<K, V>, Callback, Future<RecordMetadata>> park;

  /** A guard with the default options. */
  public KafkaGuard(DlqdClient client) {
    this.client = client;
  }

  /** Sets how a record is named. Use it if a serializer adds the job type's header, or if records have a version. */
  public KafkaGuard<K, V> describedBy(Function<ProducerRecord<K, V>, Job> describe) {
    this.describe = describe;
    return this;
  }

  /** Sets how long a held record waits, and what happens to it then. */
  public KafkaGuard<K, V> waiting(Wait wait) {
    this.wait = wait;
    return this;
  }

  /**
   * Sets a function that stores a held record elsewhere, such as in another topic. It is called at once in place of
   * {@code send}, with the same record and callback. The callback may be null.
   */
  public KafkaGuard<K, V> parkingWith(BiFunction<ProducerRecord<K, V>, Callback, Future<RecordMetadata>> park) {
    this.park = park;
    return this;
  }

  /** Returns a producer whose {@code send} is guarded. Every other method goes straight to the given one. */
  @SuppressWarnings("unchecked")
  public Producer<K, V> wrap(Producer<K, V> producer) {
    // Each Kafka release changes the methods of Producer. A proxy fits the release that the application has.
    InvocationHandler handler = (proxy, method, args) -> {
      if (method.getName().equals("send")) {
        return send(producer, (ProducerRecord<K, V>) args[0], args.length > 1 ? (Callback) args[1] : null);
      }
      if (method.getName().equals("equals")) {
        return proxy == args[0];
      }
      try {
        return method.invoke(producer, args);
      } catch (InvocationTargetException failed) {
        throw failed.getCause();
      }
    };
    Class<?>[] interfaces = {Producer.class};
    return (Producer<K, V>) Proxy.newProxyInstance(Producer.class.getClassLoader(), interfaces, handler);
  }

  private Future<RecordMetadata> send(Producer<K, V> producer, ProducerRecord<K, V> record, Callback callback) {
    Job job = describe.apply(record);
    if (park == null) {
      return client.publish(job, wait, () -> producer.send(record, callback));
    }
    return client.publishOrPark(job, () -> producer.send(record, callback), () -> park.apply(record, callback));
  }

  private static Job describeAsDlqdDoes(ProducerRecord<?, ?> record) {
    for (String name : JOB_TYPE_HEADERS) {
      Header header = record.headers().lastHeader(name);
      if (header != null && header.value() != null) {
        return new Job(record.topic(), new String(header.value(), StandardCharsets.UTF_8));
      }
    }
    return new Job(record.topic(), record.topic());
  }
}
