wg_layer(commands PART_OF CLI LIBRARIES CLI11::CLI11 tomlplusplus::tomlplusplus Threads::Threads)
