#include "tests/support/reference.hpp"

#include <fstream>
#include <iterator>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace test {

std::vector<double> reference(const std::string& file, const std::string& key) {
  std::ifstream stream{"tests/reference/" + file};
  for (std::string line; std::getline(stream, line);) {
    if (!line.starts_with(key + " ")) continue;
    std::istringstream numbers{line.substr(key.size())};
    return {std::istream_iterator<double>{numbers}, {}};
  }
  throw std::runtime_error{"no row '" + key + "' in tests/reference/" + file};
}

}  // namespace test
