package io.dlqd.client;

import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.regex.Pattern;
import java.util.stream.Collectors;

/**
 * Reads and writes JSON, so that the client needs no dependency. Values are maps, lists, strings, numbers, booleans and
 * null. Every number is read as a {@code Double}.
 */
final class Json {
  private static final Pattern NUMBER = Pattern.compile("-?\\d+(\\.\\d+)?([eE][+-]?\\d+)?");
  /** Deeper nesting is refused, so that a wrong answer cannot overflow the stack. */
  private static final int MAX_DEPTH = 50;

  private final String text;
  private int position;

  private Json(String text) {
    this.text = text;
  }

  /** Throws {@code IllegalArgumentException} if the text is not JSON. */
  static Object parse(String text) {
    var reader = new Json(text);
    Object value = reader.readValue(0);
    reader.skipSpace();
    if (reader.position < text.length()) {
      throw reader.invalid();
    }
    return value;
  }

  static String write(Object value) {
    if (value instanceof Map<?, ?> map) {
      return map.entrySet().stream()
          .map(field -> write(field.getKey()) + ":" + write(field.getValue()))
          .collect(Collectors.joining(",", "{", "}"));
    }
    if (value instanceof List<?> list) {
      return list.stream().map(Json::write).collect(Collectors.joining(",", "[", "]"));
    }
    return value instanceof String string ? quote(string) : String.valueOf(value);
  }

  private static String quote(String string) {
    var quoted = new StringBuilder("\"");
    for (char character : string.toCharArray()) {
      if (character < ' ' || character == '"' || character == '\\') {
        quoted.append(String.format("\\u%04x", (int) character));
      } else {
        quoted.append(character);
      }
    }
    return quoted.append('"').toString();
  }

  private Object readValue(int depth) {
    if (depth > MAX_DEPTH) {
      throw invalid();
    } else if (accept("{")) {
      return readObject(depth);
    } else if (accept("[")) {
      return readArray(depth);
    } else if (accept("\"")) {
      return readString();
    } else if (accept("true")) {
      return true;
    } else if (accept("false")) {
      return false;
    } else if (accept("null")) {
      return null;
    }
    var number = NUMBER.matcher(text).region(position, text.length());
    if (!number.lookingAt()) {
      throw invalid();
    }
    position = number.end();
    return Double.valueOf(number.group());
  }

  private Map<String, Object> readObject(int depth) {
    var fields = new LinkedHashMap<String, Object>();
    while (!accept("}")) {
      if (!fields.isEmpty()) {
        expect(",");
      }
      expect("\"");
      String name = readString();
      expect(":");
      fields.put(name, readValue(depth + 1));
    }
    return fields;
  }

  private List<Object> readArray(int depth) {
    var items = new ArrayList<Object>();
    while (!accept("]")) {
      if (!items.isEmpty()) {
        expect(",");
      }
      items.add(readValue(depth + 1));
    }
    return items;
  }

  /** Reads the rest of a string whose opening quote has been read. */
  private String readString() {
    var string = new StringBuilder();
    for (char character = next(); character != '"'; character = next()) {
      string.append(character == '\\' ? readEscape() : character);
    }
    return string.toString();
  }

  private char readEscape() {
    char escape = next();
    return switch (escape) {
      case '"', '\\', '/' -> escape;
      case 'b' -> '\b';
      case 'f' -> '\f';
      case 'n' -> '\n';
      case 'r' -> '\r';
      case 't' -> '\t';
      case 'u' -> (char) Integer.parseInt(new String(new char[] {next(), next(), next(), next()}), 16);
      default -> throw invalid();
    };
  }

  private char next() {
    if (position >= text.length()) {
      throw invalid();
    }
    return text.charAt(position++);
  }

  /** Reads a token if it comes next. */
  private boolean accept(String token) {
    skipSpace();
    boolean isNext = text.startsWith(token, position);
    if (isNext) {
      position += token.length();
    }
    return isNext;
  }

  private void expect(String token) {
    if (!accept(token)) {
      throw invalid();
    }
  }

  private void skipSpace() {
    while (position < text.length() && Character.isWhitespace(text.charAt(position))) {
      position++;
    }
  }

  private IllegalArgumentException invalid() {
    return new IllegalArgumentException("its answer is not JSON, at character " + position);
  }
}
