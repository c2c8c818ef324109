# Writes examples.cpp and examples.c from Markdown pages. Usage: awk -f extract.awk PAGE.md...
#
# A page's blocks in one language become one function, so a block may use the names of those above
# it. Their #include lines go to the top of the file, and errors point to the page's own lines.

function end_page() {
  if (code["cpp"] != "") {
    functions["cpp"] = functions["cpp"] "TEST_F(CppExamples, " page ") {\n" code["cpp"] "}\n"
  }
  if (code["c"] != "") {
    functions["c"] = functions["c"] "void page_" page "(void) {\n" code["c"] "}\n"
    functions["cpp"] = functions["cpp"] "extern \"C\" void page_" page "();\n" \
      "TEST_F(CExamples, " page ") { page_" page "(); }\n"
  }
  code["cpp"] = code["c"] = ""
}

FNR == 1 {
  end_page()
  page = FILENAME
  gsub(/^.*\/|\.md$/, "", page)
  gsub(/[^A-Za-z0-9]/, "_", page)
}

/^```(cpp|c)$/ {
  language = substr($0, 4)
  block = "#line " (FNR + 1) " \"" FILENAME "\"\n"
  next
}

language == "" { next }

# C has no local functions, so a block that defines one goes to the top too.
$0 == "```" && block ~ /^#line[^\n]*\nstatic [^=\n]*\) \{\n/ {
  includes[language] = includes[language] block
  block = ""
}

$0 == "```" {
  code[language] = code[language] block
  language = ""
  next
}

# This one needs an interpreter, so the Python tests build it.
$0 == "#include <tonnage/python.h>" {
  language = ""
  next
}

/^#include/ {
  includes[language] = includes[language] $0 "\n"
  $0 = ""
}

{ block = block $0 "\n" }

END {
  end_page()
  printf "#include \"docs/fixtures.hpp\"\n%s%s", includes["cpp"], functions["cpp"] > "examples.cpp"
  printf "%s%s", includes["c"], functions["c"] > "examples.c"
}
