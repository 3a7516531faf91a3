#include <widegrad/apps/cli/main.h>

int main(int argc, char** argv) { return wg::cli::main(argc, argv); }
