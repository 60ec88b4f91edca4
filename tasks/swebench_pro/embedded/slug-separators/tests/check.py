from slug import slugify

assert slugify("Hello, World!") == "hello-world"
assert slugify("  a -- b  ") == "a-b"
assert slugify("Python 3") == "python-3"
assert slugify("?!") == ""
