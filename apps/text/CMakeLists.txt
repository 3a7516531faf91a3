wg_layer(text LIBRARIES wg::pcre2 wg::utf8proc Threads::Threads)
