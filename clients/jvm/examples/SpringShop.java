import io.dlqd.client.DlqdClient;
import io.dlqd.client.Job;
import io.dlqd.client.kafka.KafkaGuard;
import java.util.Map;
import org.apache.kafka.common.serialization.StringSerializer;
import org.springframework.beans.factory.annotation.Value;
import org.springframework.context.annotation.AnnotationConfigApplicationContext;
import org.springframework.context.annotation.Bean;
import org.springframework.context.annotation.Configuration;
import org.springframework.kafka.core.DefaultKafkaProducerFactory;
import org.springframework.kafka.core.KafkaTemplate;
import org.springframework.kafka.core.ProducerFactory;

/**
 * A Spring application whose {@code KafkaTemplate} obeys dlqd's throttles. It sends three orders to the topic that its
 * argument names. Run it with {@code -Dkafka.servers=HOST:PORT}, and with {@code DLQD_SERVER} set.
 */
@Configuration
public class SpringShop {
  /** Spring closes the client at shutdown, which sends its last report. */
  @Bean
  DlqdClient dlqd() {
    return DlqdClient.fromEnvironment();
  }

  /** With Spring Boot, add the same post processor in a {@code DefaultKafkaProducerFactoryCustomizer} bean. */
  @Bean
  ProducerFactory<String, String> producerFactory(DlqdClient dlqd, @Value("${kafka.servers}") String servers) {
    var factory = new DefaultKafkaProducerFactory<>(
        Map.of("bootstrap.servers", servers), new StringSerializer(), new StringSerializer());
    // The job type must be the one that dlqd shows for the dead letters. With Spring's JSON serializer, that is the
    // name of the value's class.
    var guard = new KafkaGuard<String, String>(dlqd).describedBy(record -> new Job(record.topic(), "order-placed"));
    factory.addPostProcessor(guard::wrap);
    return factory;
  }

  @Bean
  KafkaTemplate<String, String> kafkaTemplate(ProducerFactory<String, String> producerFactory) {
    return new KafkaTemplate<>(producerFactory);
  }

  public static void main(String[] args) {
    try (var context = new AnnotationConfigApplicationContext(SpringShop.class)) {
      @SuppressWarnings("unchecked")
      KafkaTemplate<String, String> template = context.getBean(KafkaTemplate.class);
      for (int order = 0; order < 3; order++) {
        template.send(args[0], "order " + order).join();
      }
    }
  }
}
