kernels.so: scale.o shift.o
	g++ -shared -o $@ $^

# Without its last two flags, nvcc writes its process's number into each object.
%.o: %.cu
	ccache nvcc -c $< -o $@ -arch=sm_90 -Xcompiler -fPIC --objdir-as-tempdir --frandom-seed=$<
