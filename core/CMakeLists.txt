wg_layer(core LIBRARIES spdlog::spdlog nlohmann_json::nlohmann_json wg::xxhash OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
