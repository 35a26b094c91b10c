# Turns one line of a fixture into inputs for the target $target. Each input is one line of escapes for `printf %b`.

def escaped: @uri | split("%") | join("\\x");
def parts: map(. // "" | tostring | escaped) | join("\\x1e");
def byte: "\\0\(. / 64 | floor)\((. / 8 | floor) % 8)\(. % 8)";
def size: split("\\") | (.[0] | length) + (.[1:] | map(length - (if startswith("x") then 2 else 3 end)) | add // 0);

# AMQP's strings, with one byte or four bytes of length, and its typed values.
def short: (size | byte) + .;
def long: "\\x00\\x00" + (size / 256 | floor | byte) + (size % 256 | byte) + .;
def amqp_value:
  if type == "object" then "F" + (to_entries | map((.key | escaped | short) + (.value | amqp_value)) | join("") | long)
  elif type == "array" then "A" + (map(amqp_value) | join("") | long)
  elif type == "number" then "I\\x00\\x00\\x00" + (fabs % 256 | byte)
  else "S" + (tostring | escaped | long)
  end;

if $target == "causes" then [.error, .stack, .error_class] | parts
elif $target == "format" then [(.headers // {} | to_entries[] | .key, .value), .body] | parts
else
  # Properties that hold only headers, and then the same properties and the body as two frames.
  ("\\x20\\x00" + (.headers // {body} | amqp_value | .[1:])) as $properties
  | $properties,
    "\\x02\\x00\\x01\($properties | long)\\xce\\x03\\x00\\x01\(.body | tojson | escaped | long)\\xce"
end
