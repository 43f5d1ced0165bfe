// Each paragraph is a case. The tests give it random inputs, with 5 for every dynamic size.

func.func @permuted_and_broadcast(%a: tensor<4x2xf32>, %b: tensor<3x1xf32>, %c: tensor<f32>, %d: tensor<3x4x2xf32>) -> (tensor<3x4x2xf32>) {
  %0 = linalg.generic {
    indexing_maps = [affine_map<(i, j, k) -> (k, i)>, affine_map<(i, j, k) -> (j, 0)>, affine_map<(i, j, k) -> ()>, affine_map<(i, j, k) -> (j, k, i)>],
    iterator_types = ["parallel", "parallel", "parallel"]
  } ins(%a, %b, %c : tensor<4x2xf32>, tensor<3x1xf32>, tensor<f32>) outs(%d : tensor<3x4x2xf32>) {
  ^bb0(%x: f32, %y: f32, %z: f32, %old: f32):
    %p = arith.mulf %x, %y : f32
    %q = arith.subf %p, %z : f32
    %r = arith.addf %q, %old : f32
    linalg.yield %r : f32
  } -> tensor<3x4x2xf32>
  return %0 : tensor<3x4x2xf32>
}

func.func @strided_and_reversed(%a: tensor<7x3x5xf32>, %b: tensor<3x4xf32>) -> (tensor<3x4xf32>) {
  %0 = linalg.generic {
    indexing_maps = [affine_map<(i, j) -> (i * 2 + 1, 2, 4 - j)>, affine_map<(i, j) -> (i, j)>],
    iterator_types = ["parallel", "parallel"]
  } ins(%a : tensor<7x3x5xf32>) outs(%b : tensor<3x4xf32>) {
  ^bb0(%x: f32, %old: f32):
    linalg.yield %x : f32
  } -> tensor<3x4xf32>
  return %0 : tensor<3x4xf32>
}

func.func @diagonal(%a: tensor<4x4xf32>, %b: tensor<4xf32>) -> (tensor<4xf32>) {
  %0 = linalg.generic {
    indexing_maps = [affine_map<(i) -> (i, i)>, affine_map<(i) -> (i)>],
    iterator_types = ["parallel"]
  } ins(%a : tensor<4x4xf32>) outs(%b : tensor<4xf32>) {
  ^bb0(%x: f32, %old: f32):
    linalg.yield %x : f32
  } -> tensor<4xf32>
  return %0 : tensor<4xf32>
}

func.func @divided_index(%a: tensor<4x3xf32>, %b: tensor<12xf32>) -> (tensor<12xf32>) {
  %0 = linalg.generic {
    indexing_maps = [affine_map<(i) -> (i floordiv 3, i mod 3)>, affine_map<(i) -> (i)>],
    iterator_types = ["parallel"]
  } ins(%a : tensor<4x3xf32>) outs(%b : tensor<12xf32>) {
  ^bb0(%x: f32, %old: f32):
    linalg.yield %x : f32
  } -> tensor<12xf32>
  return %0 : tensor<12xf32>
}

func.func @strided_output(%a: tensor<3xf32>, %b: tensor<7xf32>) -> (tensor<7xf32>) {
  %0 = linalg.generic {
    indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i * 2 + 1)>],
    iterator_types = ["parallel"]
  } ins(%a : tensor<3xf32>) outs(%b : tensor<7xf32>) {
  ^bb0(%x: f32, %old: f32):
    %s = arith.mulf %x, %old : f32
    linalg.yield %s : f32
  } -> tensor<7xf32>
  return %0 : tensor<7xf32>
}

func.func @overlapping_output(%a: tensor<4xf32>, %b: tensor<3xf32>, %c: tensor<9xf32>) -> (tensor<9xf32>) {
  %0 = linalg.generic {
    indexing_maps = [affine_map<(i, k) -> (i)>, affine_map<(i, k) -> (k)>, affine_map<(i, k) -> (i * 2 + k)>],
    iterator_types = ["parallel", "reduction"]
  } ins(%a, %b : tensor<4xf32>, tensor<3xf32>) outs(%c : tensor<9xf32>) {
  ^bb0(%x: f32, %y: f32, %acc: f32):
    %p = arith.mulf %x, %y : f32
    %s = arith.addf %acc, %p : f32
    linalg.yield %s : f32
  } -> tensor<9xf32>
  return %0 : tensor<9xf32>
}

func.func @two_outputs(%a: tensor<?x?xf32>, %b: tensor<?x?xf32>, %c: tensor<?x?xi1>) -> (tensor<?x?xf32>, tensor<?x?xi1>) {
  %0:2 = linalg.generic {
    indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (j, i)>],
    iterator_types = ["parallel", "parallel"]
  } ins(%a : tensor<?x?xf32>) outs(%b, %c : tensor<?x?xf32>, tensor<?x?xi1>) {
  ^bb0(%x: f32, %u: f32, %v: i1):
    %e = math.exp %x : f32
    %l = arith.cmpf ult, %x, %u : f32
    linalg.yield %e, %l : f32, i1
  } -> (tensor<?x?xf32>, tensor<?x?xi1>)
  return %0#0, %0#1 : tensor<?x?xf32>, tensor<?x?xi1>
}

func.func @matmul_transposed(%a: tensor<?x3xf32>, %b: tensor<4x?xf32>, %c: tensor<4x3xf32>) -> (tensor<4x3xf32>) {
  %0 = linalg.generic {
    indexing_maps = [affine_map<(m, n, k) -> (k, m)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (n, m)>],
    iterator_types = ["parallel", "parallel", "reduction"]
  } ins(%a, %b : tensor<?x3xf32>, tensor<4x?xf32>) outs(%c : tensor<4x3xf32>) {
  ^bb0(%x: f32, %y: f32, %acc: f32):
    %p = arith.mulf %x, %y : f32
    %s = arith.addf %acc, %p : f32
    linalg.yield %s : f32
  } -> tensor<4x3xf32>
  return %0 : tensor<4x3xf32>
}

func.func @matmul_heads(%a: tensor<2x3x4xf32>, %b: tensor<4x2x5xf32>, %c: tensor<2x2x3x5xf32>) -> (tensor<2x2x3x5xf32>) {
  %0 = linalg.generic {
    indexing_maps = [affine_map<(b, s, h, e, d) -> (b, s, d)>, affine_map<(b, s, h, e, d) -> (d, h, e)>, affine_map<(b, s, h, e, d) -> (b, h, s, e)>],
    iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction"]
  } ins(%a, %b : tensor<2x3x4xf32>, tensor<4x2x5xf32>) outs(%c : tensor<2x2x3x5xf32>) {
  ^bb0(%x: f32, %y: f32, %acc: f32):
    %p = arith.mulf %x, %y : f32
    %s = arith.addf %acc, %p : f32
    linalg.yield %s : f32
  } -> tensor<2x2x3x5xf32>
  return %0 : tensor<2x2x3x5xf32>
}

func.func @matmul_two_depths(%a: tensor<3x3x3xf32>, %b: tensor<3x3x3xf32>, %c: tensor<3x3xf32>) -> (tensor<3x3xf32>) {
  %0 = linalg.generic {
    indexing_maps = [affine_map<(m, k, n, l) -> (m, k, l)>, affine_map<(m, k, n, l) -> (l, n, k)>, affine_map<(m, k, n, l) -> (m, n)>],
    iterator_types = ["parallel", "reduction", "parallel", "reduction"]
  } ins(%a, %b : tensor<3x3x3xf32>, tensor<3x3x3xf32>) outs(%c : tensor<3x3xf32>) {
  ^bb0(%x: f32, %y: f32, %acc: f32):
    %s = math.fma %x, %y, %acc : f32
    linalg.yield %s : f32
  } -> tensor<3x3xf32>
  return %0 : tensor<3x3xf32>
}

func.func @matmul_narrow(%a: tensor<3x7xi8>, %b: tensor<7x4xi8>, %c: tensor<3x4xi32>) -> (tensor<3x4xi32>) {
  %0 = linalg.generic {
    indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (k, n)>, affine_map<(m, n, k) -> (m, n)>],
    iterator_types = ["parallel", "parallel", "reduction"]
  } ins(%a, %b : tensor<3x7xi8>, tensor<7x4xi8>) outs(%c : tensor<3x4xi32>) {
  ^bb0(%x: i8, %y: i8, %acc: i32):
    %u = arith.extui %x : i8 to i32
    %v = arith.extsi %y : i8 to i32
    %p = arith.muli %u, %v : i32
    %s = arith.subi %acc, %p : i32
    linalg.yield %s : i32
  } -> tensor<3x4xi32>
  return %0 : tensor<3x4xi32>
}

func.func @conv_generic(%a: tensor<?x2x14xf32>, %b: tensor<2x3x2xf32>, %c: tensor<?x4x3xf32>) -> (tensor<?x4x3xf32>) {
  %0 = linalg.generic {
    indexing_maps = [affine_map<(n, f, w, c, k) -> (n, c, w * 2 + k * 3)>, affine_map<(n, f, w, c, k) -> (k, f, c)>, affine_map<(n, f, w, c, k) -> (n, w, f)>],
    iterator_types = ["parallel", "parallel", "parallel", "reduction", "reduction"]
  } ins(%a, %b : tensor<?x2x14xf32>, tensor<2x3x2xf32>) outs(%c : tensor<?x4x3xf32>) {
  ^bb0(%x: f32, %y: f32, %acc: f32):
    %p = arith.mulf %x, %y : f32
    %s = arith.addf %acc, %p : f32
    linalg.yield %s : f32
  } -> tensor<?x4x3xf32>
  return %0 : tensor<?x4x3xf32>
}

func.func @conv_flipped(%a: tensor<7xf32>, %b: tensor<3xf32>, %c: tensor<5xf32>) -> (tensor<5xf32>) {
  %0 = linalg.generic {
    indexing_maps = [affine_map<(w, k) -> (w + 2 - k)>, affine_map<(w, k) -> (k)>, affine_map<(w, k) -> (w)>],
    iterator_types = ["parallel", "reduction"]
  } ins(%a, %b : tensor<7xf32>, tensor<3xf32>) outs(%c : tensor<5xf32>) {
  ^bb0(%x: f32, %y: f32, %acc: f32):
    %p = arith.mulf %x, %y : f32
    %s = arith.addf %acc, %p : f32
    linalg.yield %s : f32
  } -> tensor<5xf32>
  return %0 : tensor<5xf32>
}

func.func @sum_and_squares(%a: tensor<3x?xf32>, %b: tensor<3x1xf32>, %c: tensor<3x1xf32>) -> (tensor<3x1xf32>, tensor<3x1xf32>) {
  %0:2 = linalg.generic {
    indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i, 0)>, affine_map<(i, j) -> (i, 0)>],
    iterator_types = ["parallel", "reduction"]
  } ins(%a : tensor<3x?xf32>) outs(%b, %c : tensor<3x1xf32>, tensor<3x1xf32>) {
  ^bb0(%x: f32, %sum: f32, %squares: f32):
    %s = arith.addf %x, %sum : f32
    %p = arith.mulf %x, %x : f32
    %q = arith.addf %squares, %p : f32
    %r = arith.addf %q, %x : f32
    linalg.yield %s, %r : f32, f32
  } -> (tensor<3x1xf32>, tensor<3x1xf32>)
  return %0#0, %0#1 : tensor<3x1xf32>, tensor<3x1xf32>
}

func.func @sum_of_broadcast(%a: tensor<3xf32>, %b: tensor<?xf32>, %c: tensor<3xf32>) -> (tensor<3xf32>) {
  %0 = linalg.generic {
    indexing_maps = [affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (j)>, affine_map<(i, j) -> (i)>],
    iterator_types = ["parallel", "reduction"]
  } ins(%a, %b : tensor<3xf32>, tensor<?xf32>) outs(%c : tensor<3xf32>) {
  ^bb0(%x: f32, %unused: f32, %acc: f32):
    %s = arith.addf %x, %acc : f32
    linalg.yield %s : f32
  } -> tensor<3xf32>
  return %0 : tensor<3xf32>
}

func.func @last_iteration(%a: tensor<3x4xf32>, %b: tensor<3xf32>) -> (tensor<3xf32>) {
  %0 = linalg.generic {
    indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>],
    iterator_types = ["parallel", "reduction"]
  } ins(%a : tensor<3x4xf32>) outs(%b : tensor<3xf32>) {
  ^bb0(%x: f32, %old: f32):
    linalg.yield %x : f32
  } -> tensor<3xf32>
  return %0 : tensor<3xf32>
}

func.func @integer_extrema(%a: tensor<4x3xi8>, %b: tensor<3xi8>, %c: tensor<3xi8>, %d: tensor<3xi8>) -> (tensor<3xi8>, tensor<3xi8>, tensor<3xi8>) {
  %0:3 = linalg.generic {
    indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (j)>, affine_map<(i, j) -> (j)>, affine_map<(i, j) -> (j)>],
    iterator_types = ["reduction", "parallel"]
  } ins(%a : tensor<4x3xi8>) outs(%b, %c, %d : tensor<3xi8>, tensor<3xi8>, tensor<3xi8>) {
  ^bb0(%x: i8, %u: i8, %v: i8, %w: i8):
    %p = arith.maxui %x, %u : i8
    %q = arith.minsi %v, %x : i8
    %l = arith.cmpi ult, %w, %x : i8
    %r = arith.select %l, %w, %x : i8
    linalg.yield %p, %q, %r : i8, i8, i8
  } -> (tensor<3xi8>, tensor<3xi8>, tensor<3xi8>)
  return %0#0, %0#1, %0#2 : tensor<3xi8>, tensor<3xi8>, tensor<3xi8>
}

func.func @boolean_reductions(%a: tensor<16x2xi1>, %b: tensor<16xi1>, %c: tensor<16xi1>, %d: tensor<16xi1>) -> (tensor<16xi1>, tensor<16xi1>, tensor<16xi1>) {
  %0:3 = linalg.generic {
    indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i)>],
    iterator_types = ["parallel", "reduction"]
  } ins(%a : tensor<16x2xi1>) outs(%b, %c, %d : tensor<16xi1>, tensor<16xi1>, tensor<16xi1>) {
  ^bb0(%x: i1, %u: i1, %v: i1, %w: i1):
    %p = arith.ori %x, %u : i1
    %q = arith.andi %v, %x : i1
    %r = arith.xori %w, %x : i1
    linalg.yield %p, %q, %r : i1, i1, i1
  } -> (tensor<16xi1>, tensor<16xi1>, tensor<16xi1>)
  return %0#0, %0#1, %0#2 : tensor<16xi1>, tensor<16xi1>, tensor<16xi1>
}

func.func @max_ignoring_nan(%a: tensor<40x2xf32>, %b: tensor<40xf32>) -> (tensor<40xf32>) {
  %0 = linalg.generic {
    indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>],
    iterator_types = ["parallel", "reduction"]
  } ins(%a : tensor<40x2xf32>) outs(%b : tensor<40xf32>) {
  ^bb0(%x: f32, %acc: f32):
    %m = arith.maxnumf %x, %acc : f32
    linalg.yield %m : f32
  } -> tensor<40xf32>
  return %0 : tensor<40xf32>
}

func.func @argmax(%a: tensor<40x6xf32>, %b: tensor<40xf32>, %c: tensor<40xi64>) -> (tensor<40xf32>, tensor<40xi64>) {
  %0:2 = linalg.generic {
    indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i)>],
    iterator_types = ["parallel", "reduction"]
  } ins(%a : tensor<40x6xf32>) outs(%b, %c : tensor<40xf32>, tensor<40xi64>) {
  ^bb0(%x: f32, %best: f32, %at: i64):
    %j = linalg.index 1 : index
    %n = arith.index_cast %j : index to i64
    %m = arith.maximumf %x, %best : f32
    %l = arith.cmpf ogt, %x, %best : f32
    %s = arith.select %l, %n, %at : i64
    linalg.yield %m, %s : f32, i64
  } -> (tensor<40xf32>, tensor<40xi64>)
  return %0#0, %0#1 : tensor<40xf32>, tensor<40xi64>
}

func.func @last_argmin_with_payload(%a: tensor<2x40x3xf32>, %b: tensor<3x2xi32>, %c: tensor<40xf32>, %d: tensor<40xi32>) -> (tensor<40xf32>, tensor<40xi32>) {
  %0:2 = linalg.generic {
    indexing_maps = [affine_map<(i, j, k) -> (i, j, k)>, affine_map<(i, j, k) -> (k, i)>, affine_map<(i, j, k) -> (j)>, affine_map<(i, j, k) -> (j)>],
    iterator_types = ["reduction", "parallel", "reduction"]
  } ins(%a, %b : tensor<2x40x3xf32>, tensor<3x2xi32>) outs(%c, %d : tensor<40xf32>, tensor<40xi32>) {
  ^bb0(%x: f32, %payload: i32, %best: f32, %at: i32):
    %l = arith.cmpf ole, %x, %best : f32
    %m = arith.select %l, %x, %best : f32
    %s = arith.select %l, %payload, %at : i32
    linalg.yield %m, %s : f32, i32
  } -> (tensor<40xf32>, tensor<40xi32>)
  return %0#0, %0#1 : tensor<40xf32>, tensor<40xi32>
}

func.func @causal_mask(%a: tensor<?x?xf32>, %b: tensor<?x?xf32>) -> (tensor<?x?xf32>) {
  %lowest = arith.constant 0xFF800000 : f32
  %0 = linalg.generic {
    indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i, j)>],
    iterator_types = ["parallel", "parallel"]
  } ins(%a : tensor<?x?xf32>) outs(%b : tensor<?x?xf32>) {
  ^bb0(%x: f32, %old: f32):
    %i = linalg.index 0 : index
    %j = linalg.index 1 : index
    %l = arith.cmpi sgt, %j, %i : index
    %s = arith.select %l, %lowest, %x : f32
    linalg.yield %s : f32
  } -> tensor<?x?xf32>
  return %0 : tensor<?x?xf32>
}

func.func @index_arithmetic(%a: tensor<7x?xi64>) -> (tensor<7x?xi64>) {
  %c3 = arith.constant 3 : index
  %0 = linalg.generic {
    indexing_maps = [affine_map<(i, j) -> (i, j)>],
    iterator_types = ["parallel", "parallel"]
  } outs(%a : tensor<7x?xi64>) {
  ^bb0(%old: i64):
    %i = linalg.index 0 : index
    %j = linalg.index 1 : index
    %d = arith.subi %j, %i : index
    %p = arith.divsi %d, %c3 : index
    %q = arith.floordivsi %d, %c3 : index
    %r = arith.remsi %d, %c3 : index
    %u = arith.muli %p, %q : index
    %v = arith.maxsi %u, %r : index
    %w = affine.apply affine_map<(d0)[s0] -> (d0 mod 4 + s0 ceildiv 2)>(%d)[%v]
    %n = arith.index_cast %w : index to i64
    linalg.yield %n : i64
  } -> tensor<7x?xi64>
  return %0 : tensor<7x?xi64>
}

func.func @embedding(%a: tensor<6x4xf32>, %b: tensor<2x?xi64>) -> (tensor<2x?x4xf32>) {
  %c1 = arith.constant 1 : index
  %c6 = arith.constant 6 : index
  %n = tensor.dim %b, %c1 : tensor<2x?xi64>
  %e = tensor.empty(%n) : tensor<2x?x4xf32>
  %0 = linalg.generic {
    indexing_maps = [affine_map<(i, j, k) -> (i, j)>, affine_map<(i, j, k) -> (i, j, k)>],
    iterator_types = ["parallel", "parallel", "parallel"]
  } ins(%b : tensor<2x?xi64>) outs(%e : tensor<2x?x4xf32>) {
  ^bb0(%id: i64, %old: f32):
    %any = arith.index_cast %id : i64 to index
    %row = arith.remui %any, %c6 : index
    %fits = arith.cmpi slt, %row, %c6 : index
    cf.assert %fits, "the row is too high"
    %k = linalg.index 2 : index
    %x = tensor.extract %a[%row, %k] : tensor<6x4xf32>
    linalg.yield %x : f32
  } -> tensor<2x?x4xf32>
  return %0 : tensor<2x?x4xf32>
}

func.func @slices(%a: tensor<?x6x4xf32>) -> (tensor<?x2xf32>, tensor<1x3xf32>) {
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %n = tensor.dim %a, %c0 : tensor<?x6x4xf32>
  %half = arith.divui %n, %c2 : index
  %0 = tensor.extract_slice %a[1, 4, 1] [%half, 1, 2] [%c2, 1, 2] : tensor<?x6x4xf32> to tensor<?x2xf32>
  %1 = tensor.extract_slice %a[%half, 0, 3] [1, 3, 1] [1, 2, 1] : tensor<?x6x4xf32> to tensor<1x3xf32>
  return %0, %1 : tensor<?x2xf32>, tensor<1x3xf32>
}

func.func @insertions(%a: tensor<2x3xf32>, %b: tensor<5x7xf32>, %c: tensor<3xf32>) -> (tensor<5x7xf32>, tensor<5x7xf32>, tensor<5x7xf32>, tensor<5x7xf32>) {
  %ones = arith.constant dense<1.0> : tensor<5x7xf32>
  %0 = tensor.insert_slice %a into %b[1, 2] [2, 3] [1, 1] : tensor<2x3xf32> into tensor<5x7xf32>
  %1 = tensor.insert_slice %a into %ones[3, 1] [2, 3] [1, 1] : tensor<2x3xf32> into tensor<5x7xf32>
  %2 = tensor.insert_slice %c into %b[4, 0] [1, 3] [1, 3] : tensor<3xf32> into tensor<5x7xf32>
  %c2 = arith.constant 2 : index
  %x = tensor.extract %c[%c2] : tensor<3xf32>
  %3 = tensor.insert %x into %b[%c2, %c2] : tensor<5x7xf32>
  return %0, %1, %2, %3 : tensor<5x7xf32>, tensor<5x7xf32>, tensor<5x7xf32>, tensor<5x7xf32>
}

func.func @reshapes(%a: tensor<?x2x6xf32>) -> (tensor<?x3x2xf32>, tensor<4x?xf32>, tensor<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c3 = arith.constant 3 : index
  %c4 = arith.constant 4 : i64
  %flat = tensor.collapse_shape %a [[0, 1], [2]] : tensor<?x2x6xf32> into tensor<?x6xf32>
  %rows = tensor.dim %flat, %c0 : tensor<?x6xf32>
  %0 = tensor.expand_shape %flat [[0], [1, 2]] output_shape [%rows, 3, 2] : tensor<?x6xf32> into tensor<?x3x2xf32>
  %n = tensor.dim %a, %c0 : tensor<?x2x6xf32>
  %width = arith.muli %n, %c3 : index
  %columns = arith.index_cast %width : index to i64
  %shape = tensor.from_elements %c4, %columns : tensor<2xi64>
  %1 = tensor.reshape %a(%shape) : (tensor<?x2x6xf32>, tensor<2xi64>) -> tensor<4x?xf32>
  %both = tensor.concat dim(1) %1, %1 : (tensor<4x?xf32>, tensor<4x?xf32>) -> tensor<4x?xf32>
  %2 = tensor.cast %both : tensor<4x?xf32> to tensor<?x?xf32>
  return %0, %1, %2 : tensor<?x3x2xf32>, tensor<4x?xf32>, tensor<?x?xf32>
}

func.func @padding(%a: tensor<?x2xi64>) -> (tensor<?x5xi64>, tensor<?x?xi64>, tensor<?xi64>, tensor<?xi64>) {
  %c0 = arith.constant 0 : index
  %seven = arith.constant 7 : i64
  %n = tensor.dim %a, %c0 : tensor<?x2xi64>
  %0 = tensor.pad %a low[%n, 1] high[0, 2] {
  ^bb0(%i: index, %j: index):
    tensor.yield %seven : i64
  } : tensor<?x2xi64> to tensor<?x5xi64>
  %1 = tensor.pad %a nofold low[1, %n] high[1, 0] {
  ^bb0(%i: index, %j: index):
    %x = arith.index_cast %j : index to i64
    tensor.yield %x : i64
  } : tensor<?x2xi64> to tensor<?x?xi64>
  %2 = tensor.splat %seven[%n] : tensor<?xi64>
  %3 = tensor.generate %n {
  ^bb0(%i: index):
    %x = arith.index_cast %i : index to i64
    tensor.yield %x : i64
  } : tensor<?xi64>
  return %0, %1, %2, %3 : tensor<?x5xi64>, tensor<?x?xi64>, tensor<?xi64>, tensor<?xi64>
}

func.func @size_from_data(%a: tensor<200xf32>, %b: tensor<i64>) -> (tensor<?xf32>) {
  %x = tensor.extract %b[] : tensor<i64>
  %size = math.absi %x : i64
  %n = arith.index_cast %size : i64 to index
  %0 = tensor.extract_slice %a[3] [%n] [1] : tensor<200xf32> to tensor<?xf32>
  return %0 : tensor<?xf32>
}

func.func @named_ops(%a: tensor<3x4xf32>, %b: tensor<3xf32>) -> (tensor<4x3xf32>, tensor<3x4xf32>, tensor<3xf32>, tensor<3x4xf32>, tensor<3x4xf32>, tensor<3x4xf32>, tensor<3xf32>) {
  %e = tensor.empty() : tensor<4x3xf32>
  %0 = linalg.transpose ins(%a : tensor<3x4xf32>) outs(%e : tensor<4x3xf32>) permutation = [1, 0]
  %1 = linalg.broadcast ins(%b : tensor<3xf32>) outs(%a : tensor<3x4xf32>) dimensions = [1]
  %2 = linalg.reduce { arith.subf } ins(%a : tensor<3x4xf32>) outs(%b : tensor<3xf32>) dimensions = [1]
  %3 = linalg.map { arith.divf {fastmath = #arith.fastmath<nnan>} } ins(%a, %1 : tensor<3x4xf32>, tensor<3x4xf32>) outs(%a : tensor<3x4xf32>)
  %4 = linalg.softmax dimension(0) ins(%a : tensor<3x4xf32>) outs(%a : tensor<3x4xf32>) -> tensor<3x4xf32>
  %5 = linalg.elementwise kind=#linalg.elementwise_kind<max_signed>
    indexing_maps = [affine_map<(i, j) -> (j, i)>, affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i, j)>]
    ins(%0, %2 : tensor<4x3xf32>, tensor<3xf32>) outs(%a : tensor<3x4xf32>) -> tensor<3x4xf32>
  %6 = linalg.reduce ins(%a : tensor<3x4xf32>) outs(%b : tensor<3xf32>) dimensions = [1]
    (%x: f32, %acc: f32) {
      %p = arith.mulf %x, %acc : f32
      linalg.yield %p : f32
    }
  return %0, %1, %2, %3, %4, %5, %6 : tensor<4x3xf32>, tensor<3x4xf32>, tensor<3xf32>, tensor<3x4xf32>, tensor<3x4xf32>, tensor<3x4xf32>, tensor<3xf32>
}

func.func @matmul_with_maps(%a: tensor<3x3xi8>, %b: tensor<3x3xi8>, %c: tensor<3x3xi32>) -> (tensor<3x3xi32>, tensor<3x3xi32>, tensor<3x3xi32>) {
  %0 = linalg.matmul indexing_maps = [affine_map<(m, n, k) -> (k, m)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
    ins(%a, %b : tensor<3x3xi8>, tensor<3x3xi8>) outs(%c : tensor<3x3xi32>) -> tensor<3x3xi32>
  %1 = linalg.contract indexing_maps = [affine_map<(m, n, k) -> (k, m)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
    ins(%b, %a : tensor<3x3xi8>, tensor<3x3xi8>) outs(%0 : tensor<3x3xi32>) -> tensor<3x3xi32>
  %2 = linalg.matmul {cast = #linalg.type_fn<cast_unsigned>} ins(%a, %b : tensor<3x3xi8>, tensor<3x3xi8>) outs(%c : tensor<3x3xi32>) -> tensor<3x3xi32>
  return %0, %1, %2 : tensor<3x3xi32>, tensor<3x3xi32>, tensor<3x3xi32>
}

func.func @calls(%a: tensor<3xf32>) -> (tensor<3xf32>) {
  %0 = call @square(%a) : (tensor<3xf32>) -> tensor<3xf32>
  %1 = func.call @square(%0) : (tensor<3xf32>) -> tensor<3xf32>
  return %1 : tensor<3xf32>
}
func.func private @square(%x: tensor<3xf32>) -> tensor<3xf32> {
  %0 = arith.mulf %x, %x fastmath<contract> : tensor<3xf32>
  return %0 : tensor<3xf32>
}
