# The library holds the helper's program as text, so that there is no file to find.
file(READ chat_template.py program)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS chat_template.py)
file(CONFIGURE OUTPUT ${WG_INCLUDE}/widegrad/jinja_program.h @ONLY CONTENT
     "#pragma once\ninline constexpr const char* kJinjaProgram = R\"python(@program@)python\";\n")

wg_layer(text LIBRARIES wg::pcre2 wg::icu Threads::Threads)
