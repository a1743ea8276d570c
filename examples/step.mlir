// A training step of three layers.
!rows = tensor<512x64xf32>
!weight = tensor<64x64xf32>
%x = "pd_op.data"() {name = "x"} : () -> !rows
%w0 = "pir.builtin.parameter"() {parameter_name = "w0"} : () -> !weight
%w1 = "pir.builtin.parameter"() {parameter_name = "w1"} : () -> !weight
%w2 = "pir.builtin.parameter"() {parameter_name = "w2"} : () -> !weight
%a0 = "pd_op.matmul"(%x, %w0) : (!rows, !weight) -> !rows
%h0 = "pd_op.tanh"(%a0) : (!rows) -> !rows
%a1 = "pd_op.matmul"(%h0, %w1) : (!rows, !weight) -> !rows
%h1 = "pd_op.tanh"(%a1) : (!rows) -> !rows
%y = "pd_op.matmul"(%h1, %w2) : (!rows, !weight) -> !rows
%dh1, %g2 = "pd_op.matmul_grad"(%h1, %w2, %y) : (!rows, !weight, !rows) -> (!rows, !weight)
%da1 = "pd_op.tanh_grad"(%h1, %dh1) : (!rows, !rows) -> !rows
%dh0, %g1 = "pd_op.matmul_grad"(%h0, %w1, %da1) : (!rows, !weight, !rows) -> (!rows, !weight)
%da0 = "pd_op.tanh_grad"(%h0, %dh0) : (!rows, !rows) -> !rows
%g0 = "pd_op.matmul"(%x, %da0) {transpose_x = true} : (!rows, !rows) -> !weight
%n0 = "pd_op.subtract_"(%w0, %g0) : (!weight, !weight) -> !weight
%n1 = "pd_op.subtract_"(%w1, %g1) : (!weight, !weight) -> !weight
%n2 = "pd_op.subtract_"(%w2, %g2) : (!weight, !weight) -> !weight
