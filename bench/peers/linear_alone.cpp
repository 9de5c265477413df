// examples/linear.cpp without ddp, for bench/compile_time.
#include <iostream>
#include <numeric>
#include <vector>

#include <Eigen/Core>

int main() {
  const Eigen::MatrixXf x = Eigen::MatrixXf::Random(8, 256);
  const Eigen::RowVectorXf y = x.colwise().sum();
  Eigen::RowVectorXf w = Eigen::RowVectorXf::Zero(8), dw = w;
  std::vector<Eigen::Index> ids(32);
  float loss = 0;
  for (int step = 0; step < 500; ++step) {
    std::iota(ids.begin(), ids.end(), step % 8 * 32);
    const Eigen::RowVectorXf error = w * x(Eigen::all, ids) - y(ids);
    dw.setZero();
    dw += error * x(Eigen::all, ids).transpose();
    w -= 0.01F * dw;
    loss = error.squaredNorm() / 2;
  }
  std::cout << "w = " << w << ", loss " << loss << '\n';
  return w.isOnes(0.01F) ? 0 : 1;
}
