wg_layer(text LIBRARIES wg::pcre2 wg::icu Threads::Threads)
