#pragma once

#include <string>
#include <vector>

namespace test {

/// The row `key` of a file in tests/reference. Throws if there is none.
std::vector<double> reference(const std::string& file, const std::string& key);

}  // namespace test
